"""Counts the operations that launch a kernel or a copy."""

from collections import Counter
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

METADATA_OPERATIONS = {"_unsafe_view", "unsafe_split", "lift_fresh", "set_", "is_pinned", "record_stream"}


def launches_kernel(operator: Any) -> bool:
    name = operator.overloadpacket.__name__
    return operator.namespace == "aten" and not (operator.is_view or "empty" in name or name in METADATA_OPERATIONS)


class OperationCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if launches_kernel(operator):
            self.counts[operator.overloadpacket.__name__] += 1
        return operator(*args, **(kwargs or {}))
