"""`run.json`: one run's settings and results. All summaries and reports are derived from these records."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dist_glue.config.repeated_run import RECORD_FILE, RECORD_FORMAT
from dist_glue.errors import CorruptFileError, UserError
from dist_glue.utils.files import replace_atomically
from dist_glue.utils.schema import Schema

FORMAT = RECORD_FORMAT
CALIBRATED_FORMAT = 4  # the first whose custom tasks are calibrated, on a backbone that the job chooses
WEIGHTS_FILE = "weights.safetensors"
COMPUTE_DTYPE_KEY = "products"  # in `hardware`
BACKBONE_PRECISION_KEY = "backbone_precision"  # in `hardware`: "int8", or absent
METHOD_SOURCE_KEY = "method_source"  # in `versions`: the hash of a custom method's files
ENSEMBLE_WEIGHT_KEY = "ensemble_weight"  # in `calibration`: the pooled classifier's
STEPS_FILE = "steps.csv"
STEP_COLUMNS = ("step", "epoch", "loss", "lr", "seconds", "tokens")
PHASES = ("load", "features", "train", "eval")
METRIC_SCHEMA = Schema("split", "metric", "value", "examples", "full_examples")
MEMORY_PEAK_SCHEMA = Schema("rank", "host", "device", "phase", "peak_bytes", "reserved_bytes", "weight_bytes")
EVALUATION_SCHEMA = Schema("step", "wall_time", "split", "score", "loss")
RECORD_SCHEMA = Schema(
    ("run", "run_id"),
    "model",
    "method",
    "task",
    "seed",
    "recipe",
    "settings",
    "overrides",
    "task_definition",
    "backbone_fingerprint",
    "backbone_params",
    "data_fingerprint",
    "train_examples",
    "full_train_examples",
    ("cut_examples", "truncated_examples"),
    "status",
    "trainable_params",
    "inference_bytes",
    "world_size",
    "zero_stage",
    "seconds",
    "best_epoch",
    "versions",
    "hardware",
    "metrics",
    "memory",
    "confusion",
    "revision",
    "tokenizer_fingerprint",
    "data_files",
    "split_version",
    "execution",
    "data_flags",
    "calibration",
    "calibration_examples",
    "model_choice",
    "baseline_method",
    "run_name",
    "config",
    "swept_names",
    "command",
    "started_at",
    "finished_at",
    "format",
)


@dataclass(frozen=True)
class Metric:
    split: str
    metric: str
    value: float
    examples: int
    full_examples: int  # more than `examples` when the split was sampled


@dataclass(frozen=True)
class MemoryPeak:
    rank: int
    host: str
    device: str
    phase: str
    peak_bytes: int  # a GPU's allocated peak, or a CPU process's resident peak
    reserved_bytes: int | None  # GPUs only
    weight_bytes: int


@dataclass(frozen=True)
class Evaluation:
    """The result of one evaluation during training."""

    step: int
    wall_time: float
    split: str
    score: float
    loss: float | None  # checkpoints of formats 1 and 2 have none


@dataclass
class RunRecord:
    run_id: str
    model: str
    method: str
    task: str
    seed: int
    recipe: str
    settings: dict[str, Any]  # every setting that changes the result, resolved
    overrides: dict[str, Any]  # the settings that the user specified
    task_definition: dict[str, Any]  # Task.serialize
    backbone_fingerprint: str
    backbone_params: int
    data_fingerprint: str
    train_examples: int
    full_train_examples: int  # more than `train_examples` when the training set was sampled or partial
    truncated_examples: int  # rows, of training and evaluation, that were longer than the length limit
    status: str = "running"  # then "finished"
    trainable_params: int = 0
    inference_bytes: int = 0  # all the weights that one device needs to predict
    world_size: int = 1
    zero_stage: int = 0
    seconds: float = 0.0
    best_epoch: int | None = None  # if the recipe selects the best epoch
    versions: dict[str, str] = field(default_factory=dict)
    hardware: dict[str, str] = field(default_factory=dict)
    metrics: list[Metric] = field(default_factory=list)
    memory: list[MemoryPeak] = field(default_factory=list)
    confusion: dict[str, list[list[int]]] = field(default_factory=dict)  # by split: [true class][predicted class]
    # Formats 1 and 2 lack the next six fields.
    revision: str | None = None  # the model's commit on the hub
    tokenizer_fingerprint: str | None = None
    data_files: dict[str, str] = field(default_factory=dict)  # absolute paths of a custom task's "train" and "eval"
    split_version: int = 1  # of the algorithm that selects a custom task's evaluation rows
    execution: dict[str, str] = field(default_factory=dict)  # settings that change memory, but not the result
    data_flags: dict[str, str] = field(default_factory=dict)  # --data, or the flags that read `data_files`
    # Formats 1 to 3 lack the next four fields.
    calibration: dict[str, float] = field(default_factory=dict)  # the objective's `calibration_fields`
    calibration_examples: int = 0
    model_choice: str | None = None  # the reason for `model`, if the job chose it
    baseline_method: str = "frozen"  # "probe" if the backbone can't predict this task untrained
    # Formats 1 to 4 lack the next six fields.
    run_name: str | None = None
    config: dict[str, Any] = field(default_factory=dict)  # every flag, resolved
    swept_names: list[str] = field(default_factory=list)  # the settings with several values in the run's job
    command: str | None = None
    started_at: str | None = None  # ISO 8601, in UTC
    finished_at: str | None = None
    format: int = FORMAT

    @property
    def is_finished(self) -> bool:
        return self.status == "finished"

    @property
    def public_model_name(self) -> str:
        """Without a local path."""
        return Path(self.model).name if Path(self.model).is_absolute() else self.model

    @property
    def uses_int8(self) -> bool:
        return "int8" in (self.settings.get("precision"), self.hardware.get(BACKBONE_PRECISION_KEY))

    @property
    def is_trained_on_sample(self) -> bool:
        return self.trainable_params > 0 and self.train_examples < self.full_train_examples

    @property
    def trainable_percent(self) -> float:
        return 100 * self.trainable_params / self.backbone_params

    def serialize(self) -> dict[str, Any]:
        return RECORD_SCHEMA.serialize(self) | {
            "metrics": [METRIC_SCHEMA.serialize(metric) for metric in self.metrics],
            "memory": [MEMORY_PEAK_SCHEMA.serialize(peak) for peak in self.memory],
        }

    @classmethod
    def deserialize(cls, stored: dict[str, Any]) -> "RunRecord":
        metrics = [Metric(**METRIC_SCHEMA.deserialize(row)) for row in stored["metrics"]]
        memory = [MemoryPeak(**MEMORY_PEAK_SCHEMA.deserialize(row)) for row in stored["memory"]]
        return cls(**RECORD_SCHEMA.deserialize(stored | {"metrics": metrics, "memory": memory}))

    def save(self, run_directory: Path) -> None:
        with replace_atomically(run_directory / RECORD_FILE) as temporary_path:
            temporary_path.write_text(json.dumps(self.serialize(), indent=1), encoding="utf-8")

    @classmethod
    def load(cls, run_directory: Path) -> "RunRecord":
        path = run_directory / RECORD_FILE
        try:
            stored = json.loads(path.read_text(encoding="utf-8"))
            if stored["format"] > FORMAT:
                raise UserError(f"{path} has format {stored['format']}, from a newer dist_glue: upgrade to open it")
            return cls.deserialize(stored)
        except FileNotFoundError:
            raise UserError(f"{run_directory} is not a run directory: it has no {RECORD_FILE}") from None
        except OSError as error:
            raise UserError(f"can't read {path}: {error.strerror}") from None
        except (ValueError, KeyError, TypeError) as error:
            raise CorruptFileError(f"{path} is damaged: {error!r}") from None


def list_run_directories(output_directory: Path) -> list[Path]:
    return sorted(path.parent for path in output_directory.glob(f"*/{RECORD_FILE}"))
