"""Checkpoints: a run's training state as one safetensors file, independent of the ZeRO stage and world size."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from dist_glue.errors import CorruptFileError, UserError
from dist_glue.runs.records import EVALUATION_SCHEMA, MEMORY_PEAK_SCHEMA, STEP_COLUMNS, Evaluation, MemoryPeak
from dist_glue.utils.files import TEMPORARY_SUFFIX, replace_atomically, sync_file
from dist_glue.utils.schema import Schema

FORMAT = 3
FORMATS_WITHOUT_METADATA_DIGEST = ("1", "2")
MAX_CHECKPOINTS = 2
TENSOR_GROUP_SCHEMA = Schema("weights", ("moments", "optimizer_state"), "best_weights", "mean_weights")
PROGRESS_SCHEMA = Schema(
    "step", ("revised_at", "last_requantization_step"), "best_score", "best_epoch", "seconds", "evaluations", "memory"
)


@dataclass
class TrainerState:
    """`step` also determines the learning rate, the data position and the RNG state. Only rank 0 has the tensors."""

    step: int = 0
    last_requantization_step: int = 0
    best_score: float | None = None
    best_epoch: int | None = None
    seconds: float = 0.0
    history: list[tuple[float, ...]] = field(default_factory=list)  # for each step: STEP_COLUMNS, then the wall time
    evaluations: list[Evaluation] = field(default_factory=list)
    memory: list[MemoryPeak] = field(default_factory=list)
    weights: dict[str, Tensor] = field(default_factory=dict)  # trainable weights and the backbone's patch
    optimizer_state: dict[str, Tensor] = field(default_factory=dict)
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    mean_weights: dict[str, Tensor] = field(default_factory=dict)  # running mean of the trainable weights


def save_tensors(
    path: Path, tensors: dict[str, Tensor], extra_metadata: dict[str, str] | None = None, syncs: bool = True
) -> None:
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    metadata = {"format_version": str(FORMAT), **(extra_metadata or {})}
    write_safetensors(path, tensors, metadata | {"digest": _compute_digest(tensors, metadata)}, syncs)


def write_safetensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str], syncs: bool = True) -> None:
    with replace_atomically(path, syncs=syncs) as temporary_path:
        try:
            save_file(tensors, temporary_path, metadata)
        except SafetensorError as error:
            raise OSError(f"can't write {path}: {error}") from None


def load_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors and metadata. Raise CorruptFileError if they don't match the stored digest."""
    path.open("rb").close()  # safetensors reports a permission error as a missing file
    try:
        with safe_open(path, "pt") as archive:
            metadata = archive.metadata() or {}
            tensors = {name: archive.get_tensor(name).clone() for name in archive.keys()}  # noqa: SIM118
    except (SafetensorError, RuntimeError) as error:
        raise CorruptFileError(f"{path} is damaged: {error}") from None
    digest, version = metadata.pop("digest", None), metadata.get("format_version", "")
    if digest != _compute_digest(tensors, None if version in FORMATS_WITHOUT_METADATA_DIGEST else metadata):
        is_newer = version.isdecimal() and int(version) > FORMAT
        # If the digest matches under this format's version, the version field is corrupt.
        if is_newer and digest != _compute_digest(tensors, metadata | {"format_version": str(FORMAT)}):
            raise UserError(f"{path} is from a newer dist_glue: upgrade to open it")
        raise CorruptFileError(f"{path} is damaged: its contents don't match their checksum")
    if int(version) > FORMAT:
        raise UserError(f"{path} is from a newer dist_glue: upgrade to open it")
    return tensors, metadata


def save_checkpoint(run_directory: Path, state: TrainerState) -> None:
    tensors = {"history": torch.tensor(state.history, dtype=torch.float64).view(-1, len(STEP_COLUMNS) + 1)}
    for group, group_tensors in TENSOR_GROUP_SCHEMA.serialize(state).items():
        tensors |= {f"{group}/{name}": tensor for name, tensor in group_tensors.items()}
    progress = PROGRESS_SCHEMA.serialize(state)
    progress["memory"] = [MEMORY_PEAK_SCHEMA.serialize(peak) for peak in state.memory]
    progress["evaluations"] = [EVALUATION_SCHEMA.serialize(evaluation) for evaluation in state.evaluations]
    save_tensors(run_directory / _format_filename(state.step), tensors, {"progress": json.dumps(progress)}, syncs=False)
    # The kernel writes it out while training continues. If the power fails before that, the previous one is intact.
    paths = _list_checkpoints(run_directory)
    for path in paths[1:MAX_CHECKPOINTS]:
        sync_file(path)
    for path in paths[MAX_CHECKPOINTS:]:
        path.unlink()


def load_checkpoint(run_directory: Path, warn: Callable[[str], None]) -> TrainerState:
    """Return the newest intact checkpoint, or the initial state. The caller must have acquired the run's lock."""
    # Temporary files of `replace_atomically` and of safetensors.
    for temporary_path in (*run_directory.glob(f"*{TEMPORARY_SUFFIX}"), *run_directory.glob(".tmp*")):
        temporary_path.unlink()
    for path in _list_checkpoints(run_directory):
        try:
            return _read_checkpoint(path)
        except CorruptFileError as error:
            warn(f"{error}. Falling back to the previous checkpoint")
            path.unlink()
    return TrainerState()


def remove_checkpoints(run_directory: Path) -> None:
    for path in _list_checkpoints(run_directory):
        path.unlink(missing_ok=True)


def _list_checkpoints(run_directory: Path) -> list[Path]:
    """Return the checkpoints' paths, newest first."""
    return sorted(run_directory.glob("checkpoint-*.safetensors"), reverse=True)


def _format_filename(step: int) -> str:
    return f"checkpoint-{step:09}.safetensors"


def _read_checkpoint(path: Path) -> TrainerState:
    tensors, metadata = load_tensors(path)
    try:
        stored, history = json.loads(metadata["progress"]), tensors.pop("history").tolist()
        if metadata["format_version"] in FORMATS_WITHOUT_METADATA_DIGEST:
            _migrate_to_format_3(stored, history, path.stat().st_mtime)
        values = {key: stored[key] for key in PROGRESS_SCHEMA.attribute_by_key}
        values["memory"] = [MemoryPeak(**MEMORY_PEAK_SCHEMA.deserialize(peak)) for peak in values["memory"]]
        values["evaluations"] = [Evaluation(**EVALUATION_SCHEMA.deserialize(row)) for row in values["evaluations"]]
        state = TrainerState(**PROGRESS_SCHEMA.deserialize(values), history=list(map(tuple, history)))
        groups = TENSOR_GROUP_SCHEMA.serialize(state)
        for key, tensor in tensors.items():
            group, name = key.split("/", 1)
            groups[group][name] = tensor
    except KeyError as error:
        raise CorruptFileError(f"{path} lacks the key {error}") from None
    except (ValueError, TypeError, IndexError) as error:
        raise CorruptFileError(f"{path} is damaged: {error}") from None
    if state.step != len(history):
        raise CorruptFileError(f"{path} is damaged: its step is {state.step}, but its history has {len(history)}")
    return state


def _migrate_to_format_3(stored: dict[str, Any], history: list[list[float]], saved_time: float) -> None:
    """Formats 1 and 2 have no wall times, so derive them from `saved_time` and the steps' durations."""
    wall_time = saved_time
    for row in reversed(history):
        row.append(wall_time)
        wall_time -= row[STEP_COLUMNS.index("seconds")]
    stored["evaluations"] = [
        {"step": step, "wall_time": history[step - 1][-1], "split": "selection", "score": score, "loss": None}
        for step, score in stored["selection_scores"]
    ]


def _compute_digest(tensors: dict[str, Tensor], metadata: dict[str, str] | None) -> str:
    """Without `metadata`, this is the digest of formats 1 and 2, which covers names and bytes alone."""
    digest = xxhash.xxh3_128()
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].flatten().view(torch.uint8).numpy().data)
    if metadata is not None:
        layout = {name: [str(tensor.dtype), *tensor.shape] for name, tensor in tensors.items()}
        digest.update(json.dumps([metadata, layout], sort_keys=True).encode())
    return digest.hexdigest()
