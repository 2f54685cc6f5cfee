"""How a run was executed: the settings that its memory was measured with, and its compute dtype."""

from collections.abc import Iterable

from dist_glue.runs.records import COMPUTE_DTYPE_KEY, RunRecord

MemorySettings = tuple[tuple[str, str], ...]
_DTYPE_NAMES = {"torch.bfloat16": "bf16", "torch.float32": "fp32"}


def get_execution_settings(record: RunRecord) -> dict[str, str]:
    parallelism = {"world_size": str(record.world_size), "zero_stage": str(record.zero_stage)}
    return parallelism | dict(sorted(record.execution.items()))


def get_memory_settings(record: RunRecord) -> MemorySettings:
    """Peaks of runs that differ in any of these are never merged."""
    return (("device", "cpu" if is_cpu_run(record) else "gpu"), *get_execution_settings(record).items())


def get_peak_settings(record: RunRecord) -> MemorySettings:
    """Return the memory settings, and those that affect the peak but may differ between the seeds of one job."""
    seeds_together = record.hardware.get("seeds_together", "1")
    extras = {"precision": get_compute_dtype(record), "seeds_together": "" if seeds_together == "1" else seeds_together}
    return (*get_memory_settings(record), *((name, value) for name, value in extras.items() if value))


def format_settings(settings: Iterable[tuple[str, str]]) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings)


def get_compute_dtype(record: RunRecord) -> str:
    """Return `int8`, `bf16` or `fp32`, or an empty string if the record has no compute dtype."""
    return "int8" if record.uses_int8 else _DTYPE_NAMES.get(record.hardware.get(COMPUTE_DTYPE_KEY, ""), "")


def get_peak_bytes(record: RunRecord) -> int:
    return max((peak.peak_bytes for peak in record.memory), default=0)


def is_cpu_run(record: RunRecord) -> bool:
    return any(peak.reserved_bytes is None for peak in record.memory)
