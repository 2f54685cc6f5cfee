"""Records the arguments that a transformers model passes to its blocks, so that each block can run on its own."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

# A block's positional arguments after the hidden states, and its keyword arguments.
BlockArguments = tuple[tuple[Any, ...], dict[str, Any]]


class _CallLog:
    """A bare list would not stay shared: torch's exporter copies each module's containers."""

    def __init__(self) -> None:
        self.calls: list[tuple[Tensor, BlockArguments]] = []


def _copy_if_parameter(value: Any) -> Any:
    return value.clone() if isinstance(value, nn.Parameter) else value


class BlockRecorder(nn.Module):
    """Replaces a block, and returns its input unchanged. `output_length` is None if the block returns no tuple."""

    def __init__(self, block: nn.Module, output_length: int | None, log: _CallLog) -> None:
        super().__init__()
        self.output_length, self.log = output_length, log
        for name, value in vars(block).items():  # a model may select a block's mask by one of these
            if isinstance(value, str | int) and not name.startswith("_"):
                setattr(self, name, value)

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        # ZeRO-3 releases a parameter, such as a table of relative positions, before the block runs.
        arguments = tuple(map(_copy_if_parameter, args)), {key: _copy_if_parameter(arg) for key, arg in kwargs.items()}
        self.log.calls.append((hidden_states, arguments))
        return hidden_states if self.output_length is None else (hidden_states, *[None] * (self.output_length - 1))


class RecordingModel(nn.Module):
    """`model`, whose blocks it replaces in place. The rest computes positions, masks and the first block's input."""

    def __init__(self, model: nn.Module, block_names: Iterable[str], output_length: int | None) -> None:
        super().__init__()
        self.model = model
        self._log = _CallLog()
        for name in set(block_names):
            model.set_submodule(name, BlockRecorder(model.get_submodule(name), output_length, self._log))

    def forward(self, **inputs: Tensor) -> tuple[Tensor, list[BlockArguments]]:
        """Return the first block's input, and the other arguments of each block."""
        try:
            self.model(**inputs)
            return self._log.calls[0][0], [arguments for _, arguments in self._log.calls]
        finally:
            self._log.calls.clear()


def call_block(block: nn.Module, hidden_states: Tensor, arguments: BlockArguments) -> Tensor:
    return get_hidden_states(block(hidden_states, *arguments[0], **arguments[1]))


def get_hidden_states(block_output: Any) -> Tensor:
    return block_output if isinstance(block_output, Tensor) else block_output[0]
