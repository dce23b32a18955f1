"""The rotary tables of a traced model, computed by its own code for every position at once."""

from collections.abc import Callable, Hashable
from typing import Any

import torch

from opforge.models.patterns.rotary import Rotation, doubled
from opforge.models.tracing.graph import Node, Unproved
from opforge.models.tracing.program import Program

_COLUMNWISE = ("unsqueeze", "getitem", "getattr", "size", "floordiv", "repeat_interleave", "cast")
"""What a model may do to the tables on their way to a layer."""


class Tables:
    def __init__(self, program: Program, like: Callable[[], torch.Tensor]) -> None:
        """`like` gives a tensor with the dtype and device of the model's activations."""
        self._program, self._like = program, like
        self._rotations: dict[Hashable, Rotation] = {}
        self.max_positions: int | None = None

    def index(self, rotation: Rotation) -> int:
        if rotation.form.gathered:
            raise Unproved("reorders the columns that it rotates")
        key = (self._key(rotation.cos), self._key(rotation.sin), rotation.form)
        self._rotations.setdefault(key, rotation)
        return list(self._rotations).index(key)

    def _key(self, value: Any) -> Hashable:
        """Equal for equal computations, of which each layer has its own."""
        match value:
            case Node("table", [call, item]):
                self._note_limit(call)
                return call, item
            case Node(op) if op in _COLUMNWISE:
                return op, self._key(value.args)
            case Node():
                raise Unproved("rotates by something other than its rotary tables")
            case slice():
                return self._key((value.start, value.stop, value.step))
            case tuple() | list():
                return tuple(map(self._key, value))
        return value  # type: ignore[no-any-return]

    def _note_limit(self, call: Node) -> None:
        module = call.args[0]
        path, kinds = self._program.name(module), module.rope_type
        self._program.require(f"{path}.rope_type == {kinds!r}")
        positions = [each for each in call.operands[1:] if each.target == "position_ids"]
        if len(call.operands) != 2 or not positions:
            raise Unproved("makes its rotary tables from something other than the positions")
        for layer_type, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
            settings = module.config.rope_parameters
            if "dynamic" in kind:
                limit = module.original_max_seq_len - 1
            elif kind == "longrope":
                settings = settings[layer_type] if layer_type else settings
                limit = settings["original_max_position_embeddings"]
            else:
                continue
            self.max_positions = min(limit, self.max_positions or limit)

    def fits(self, rotation: Rotation, head_size: int) -> bool:
        """Whether the tables have a row for each token, and broadcast over the heads."""
        values: dict[Node, Any] = {}
        cos, sin, width = (
            self._evaluate(each, 2, values) for each in (rotation.cos, rotation.sin, rotation.width)
        )
        columns = (width or head_size) // (1 + rotation.form.half_tables)
        return bool(cos.shape == sin.shape == (1, 1, 2, columns))

    @torch.no_grad()
    def compute(self, count: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Rows past max_positions are zeros. Asking the model for them would change the others."""
        made = min(count, self.max_positions or count)
        values: dict[Node, Any] = {}

        def table(node: Node, rotation: Rotation) -> torch.Tensor:
            rows = self._evaluate(node, made, values)[0, 0]
            rows = doubled(rows, rotation.form.interleaved) if rotation.form.half_tables else rows
            return torch.nn.functional.pad(rows, (0, 0, 0, count - made))

        return [(table(each.cos, each), table(each.sin, each)) for each in self._rotations.values()]

    def _evaluate(self, value: Any, count: int, values: dict[Node, Any]) -> Any:
        def evaluated(each: Any) -> Any:
            return self._evaluate(each, count, values)

        match value:
            case Node() if value in values:
                return values[value]
            case Node("table", [call, item]):
                return evaluated(call)[item]
            case Node("input", target="position_ids"):
                return torch.arange(count, device=self._like().device)[None]
            case Node(op) if op == "rotary" or op in _COLUMNWISE:
                args = evaluated(value.given)
                keywords = {name: evaluated(each) for name, each in value.keywords.items()}
                function = value.args[0] if op == "rotary" else value.target
                if isinstance(function, str):
                    function, args = getattr(args[0], function), args[1:]
                values[value] = function(*args, **keywords)
                return values[value]
            case Node():  # The activations, of which the rotary module reads no values.
                return self._like().new_empty(1, count, 0)
            case slice():
                return slice(*evaluated((value.start, value.stop, value.step)))
            case tuple() | list():
                return type(value)(map(evaluated, value))
        return value
