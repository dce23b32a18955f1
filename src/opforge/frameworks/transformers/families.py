"""The model families that accelerate knows, as data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

_DENSE = {
    "RMSNorm": "norm",
    "Attention": "attention",
    "MLP": "mlp",
    "DecoderLayer": "layer",
    "ForCausalLM": "head",
}
_SPARSE = {**_DENSE, "TopKRouter": "router", "Experts": "experts"}


@dataclass(frozen=True)
class Family:
    model_type: str
    prefix: str
    """What the names of its classes start with."""
    roles: Mapping[str, str]
    """The rest of each class's name, and the part that the class plays."""
    head_norms: bool = False
    """Whether attention normalises each query and key head."""
    window: Literal["config", "module"] | None = None
    """What holds the sliding_window that attention passes on."""
    float32_routing: bool = False
    """Whether the router's weights stay in float32."""

    @property
    def source(self) -> str:
        return f"transformers.models.{self.model_type}.modeling_{self.model_type}"


FAMILIES = (
    Family("llama", "Llama", _DENSE),
    Family("mistral", "Mistral", _DENSE, window="config"),
    Family("qwen2", "Qwen2", _DENSE, window="module"),
    Family("qwen3", "Qwen3", _DENSE, window="module", head_norms=True),
    Family("qwen3_moe", "Qwen3Moe", _SPARSE, window="module", head_norms=True),
    Family("mixtral", "Mixtral", _SPARSE, window="config", float32_routing=True),
)

_CLASSES = {
    (family.source, family.prefix + suffix): (family, role)
    for family in FAMILIES
    for suffix, role in family.roles.items()
}


def identify(cls: type) -> tuple[Family, str] | None:
    """The family and role of one of transformers' own classes, or of a subclass."""
    keys = ((base.__module__, base.__name__) for base in cls.__mro__)
    return next((_CLASSES[key] for key in keys if key in _CLASSES), None)
