// One source file holds every pass, because MindSpore's headers are most of each compile.
#include "duplicate_marked.h"
#include "fold_add_neg.h"

namespace passes {

class Plugin : public opt::CustomPassPlugin {
 public:
  std::string GetPluginName() const override { return "mindspore_passes"; }

  std::vector<std::string> GetAvailablePassNames() const override {
    return {"DuplicateMarked", "FoldAddNeg"};
  }

  std::shared_ptr<opt::Pass> CreatePass(const std::string& name) const override {
    if (name == "DuplicateMarked") return std::make_shared<DuplicateMarked>();
    if (name == "FoldAddNeg") return std::make_shared<FoldAddNeg>();
    return nullptr;
  }
};

}  // namespace passes

EXPORT_CUSTOM_PASS_PLUGIN(passes::Plugin)
