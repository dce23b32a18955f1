// Rewrites x + (-y) as x - y.
#pragma once

#include "mindspore/include/custom_pass_api.h"

namespace passes {

using namespace mindspore;

class FoldAddNeg : public opt::PatternToPatternPass {
 public:
  FoldAddNeg() : PatternToPatternPass("FoldAddNeg") {}

  void DefineSrcPattern(opt::SrcPattern* pattern) override {
    pattern->AddVar("x").AddVar("y");
    pattern->AddCNode("negated", {named("Neg"), "y"});
    pattern->AddCNode("sum", {named("Add"), "x", "negated"});
  }

  void DefineDstPattern(opt::DstPattern* pattern) override {
    const auto finish = [](const opt::PatternMap& matched, const AnfNodePtr& difference) {
      difference->set_abstract(matched.Get("sum")->abstract());
      return difference;
    };
    pattern->AddCNode("difference", {named("Sub"), "x", "y"}, finish);
  }

 private:
  static PrimitivePtr named(const char* name) { return std::make_shared<Primitive>(name); }
};

}  // namespace passes
