"""Keeps an overwritten argument's earlier values for the backward pass."""

import torch

from opforge.frameworks.torch import compat

_library = torch.library.Library("opforge_state", "FRAGMENT")
_library.define("snapshot(Tensor state) -> Tensor", tags=[torch.Tag.pt2_compliant_tag])
_library.impl("snapshot", torch.clone, "CompositeExplicitAutograd")
torch.library.register_fake("opforge_state::snapshot", lambda state: state.clone(), lib=_library)


def snapshot(state: torch.Tensor) -> torch.Tensor:
    """A copy. In a traced graph it is an operator of our own, because torch.compile would rather
    clone again in the backward pass than keep a clone, and by then the state has changed."""
    traced = compat.dispatch_mode_active()
    return torch.ops.opforge_state.snapshot(state) if traced else state.clone()
