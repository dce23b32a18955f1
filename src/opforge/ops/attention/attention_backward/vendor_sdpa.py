from ..sdpa import PLATFORMS, plan
from ..sdpa import backward as attention_backward

__all__ = ["PLATFORMS", "attention_backward", "plan"]
