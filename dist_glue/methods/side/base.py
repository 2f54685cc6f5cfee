"""The options that side methods share, and which blocks they tap."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from dist_glue.errors import UserError
from dist_glue.methods.base import Method
from dist_glue.methods.options import NonNegativeInt
from dist_glue.models.backbone import Backbone, Taps

TWELVE_LAYER_TAPS = (1, 2, 3, 5, 6, 7, 9, 10, 11)  # as published


@dataclass(frozen=True)
class SideMethod(Method):
    required_tap_count: ClassVar[int] = 1  # this many of each stack's last blocks are always tapped
    streamed_max_tokens = 1024

    width: NonNegativeInt = 0  # the side network's hidden size; 0 for the method's default
    taps: tuple[NonNegativeInt, ...] = ()  # block indices, from 0

    def get_default_width(self, backbone: Backbone) -> int:
        return max(1, backbone.hidden_size // 8)

    def resolve_options(self, backbone: Backbone) -> Self:
        num_layers = max(stack.num_layers for stack in backbone.stacks)
        if any(not 0 <= index < num_layers for index in self.taps):
            raise UserError(f"--set taps: this backbone's blocks are 0 to {num_layers - 1}")
        taps, default_method = self._select_blocks(num_layers), replace(self, taps=())
        is_default = self.get_taps(backbone) == default_method.get_taps(backbone)
        return replace(self, width=self.width or self.get_default_width(backbone), taps=() if is_default else taps)

    def describe_options(self, backbone: Backbone) -> dict[str, Any]:
        return super().describe_options(backbone) | {"taps": self.list_tapped_blocks(backbone)}

    def list_tapped_blocks(self, backbone: Backbone) -> tuple[int, ...]:
        """Of the deepest stack."""
        return self._select_blocks(max(stack.num_layers for stack in backbone.stacks))

    def get_taps(self, backbone: Backbone) -> Taps:
        return {stack.name: self._select_blocks(stack.num_layers) for stack in backbone.stacks}

    def _select_blocks(self, num_layers: int) -> tuple[int, ...]:
        default = TWELVE_LAYER_TAPS if num_layers == 12 else range(num_layers - 1, -1, -1 if num_layers < 12 else -2)
        indices = {*(self.taps or default), *range(num_layers - self.required_tap_count, num_layers)}
        return tuple(sorted(index for index in indices if 0 <= index < num_layers))


def merge_taps(methods: list[Method], backbone: Backbone) -> list[Method]:
    """Give variants of one method the union of their taps, so that one pass over the backbone serves all of them."""
    side_methods = [method for method in methods if isinstance(method, SideMethod)]
    if not side_methods or type(side_methods[0]).get_taps is not SideMethod.get_taps:
        return methods
    if len({method.taps for method in side_methods}) == 1:
        return methods
    taps = {index for method in side_methods for indices in method.get_taps(backbone).values() for index in indices}
    return [replace(method, taps=tuple(sorted(taps))) for method in side_methods]
