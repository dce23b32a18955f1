// Gives each consumer of a marked operator its own copy of that operator.
//
// A sharded weight that is gathered once stays in memory from its first use to its last, often
// from the forward pass to the backward. Gathering it for each use trades traffic for memory.
#pragma once

#include <algorithm>
#include <map>
#include <vector>

#include "mindspore/core/include/ir/graph_utils.h"
#include "mindspore/include/custom_pass_api.h"

namespace passes {

using namespace mindspore;

class DuplicateMarked : public opt::Pass {
 public:
  DuplicateMarked() : Pass("DuplicateMarked") {}

  bool Run(const FuncGraphPtr& graph) override {
    const FuncGraphManagerPtr manager = graph->manager();
    const AnfNodePtrList nodes = TopoSort(graph->get_return(), SuccDeeperSimple);
    bool changed = false;
    // Consumers first, so that a chain of marked operators is copied whole.
    for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
      if (is_marked(*node)) changed |= duplicate(manager, (*node)->cast<CNodePtr>());
    }
    return changed;
  }

 private:
  static bool is_depend(const PrimitivePtr& primitive) {
    return primitive && primitive->name() == "Depend";
  }

  static bool is_marked(const AnfNodePtr& node) {
    const PrimitivePtr primitive = GetCNodePrimitive(node);
    // A Depend hands its first input on, and would otherwise hide that value's real consumers.
    if (is_depend(primitive)) return is_marked(node->cast<CNodePtr>()->input(1));
    const ValuePtr mark = primitive ? primitive->GetAttr("duplicate_on_multiple_users") : nullptr;
    if (!mark || !mark->isa<BoolImm>() || !GetValue<bool>(mark)) return false;
    // An operator with a side effect must happen once.
    const AnfNodePtrList inputs = node->cast<CNodePtr>()->inputs();
    return std::none_of(inputs.begin(), inputs.end(), HasAbstractMonad);
  }

  bool duplicate(const FuncGraphManagerPtr& manager, const CNodePtr& node) {
    const auto& users = manager->node_users()[node];
    const std::vector<std::pair<AnfNodePtr, int>> uses(users.begin(), users.end());
    std::map<AnfNodePtr, AnfNodePtr> copies;  // By consumer. The first keeps the original.
    for (const auto& [consumer, position] : uses) {
      if (only_orders(consumer, position)) continue;
      if (!copies.count(consumer)) {
        const CNodePtr own = copies.empty() ? node : copy_of(node);
        copies[consumer] = own;
      }
      if (copies[consumer] != node) manager->SetEdge(consumer, position, copies[consumer]);
    }
    return copies.size() > 1;
  }

  // These edges say what runs first, and never read the value.
  static bool only_orders(const AnfNodePtr& consumer, int position) {
    const PrimitivePtr primitive = GetCNodePrimitive(consumer);
    return primitive && position > 1 &&
           (is_depend(primitive) || primitive->name() == "UpdateState");
  }

  CNodePtr copy_of(const CNodePtr& node) {
    // Each copy's operator differs in an attribute, or MindSpore would merge them again.
    const PrimitivePtr primitive = GetCNodePrimitive(node)->Clone();
    primitive->AddAttr("duplicate_number", MakeValue(++copies_made_));
    AnfNodePtrList inputs = node->inputs();
    inputs[0] = NewValueNode(primitive);
    const CNodePtr copy = node->func_graph()->NewCNode(inputs);
    copy->set_abstract(node->abstract());
    copy->set_scope(node->scope());
    copy->set_attrs(node->attrs());
    copy->set_primal_attrs(node->primal_attrs());
    return copy;
  }

  int64_t copies_made_ = 0;
};

}  // namespace passes
