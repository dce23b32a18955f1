from ..sdpa import PLATFORMS, plan
from ..sdpa import forward as attention

__all__ = ["PLATFORMS", "attention", "plan"]
