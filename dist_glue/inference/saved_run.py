"""A finished run, loaded for prediction."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import repeat
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from dist_glue.config.recipes import Recipe
from dist_glue.config.settings import Settings, parse_flags
from dist_glue.data.encoding import TokenizedDataset
from dist_glue.data.tables.columns import find_text_column_indices
from dist_glue.data.tables.memory_table import wrap_memory_table
from dist_glue.data.tables.table import open_table
from dist_glue.data.tasks import Task
from dist_glue.errors import UserError
from dist_glue.inference.evaluation import EvaluationInput, evaluate_table
from dist_glue.inference.options import CHUNK_ROW_COUNT, InferenceOptions, InferencePlan
from dist_glue.inference.predictor import Predictor
from dist_glue.methods.base import Method
from dist_glue.methods.loading import load_method_class
from dist_glue.methods.registry import is_custom_method
from dist_glue.models.loading import PretrainedWeights
from dist_glue.runs.lookup import find_only_run
from dist_glue.runs.records import WEIGHTS_FILE, RunRecord
from dist_glue.runtime.device_memory import limit_allocator
from dist_glue.utils.console import Console

PROBABILITY_PREFIX = "probability_"


@dataclass(frozen=True)
class Prediction:
    value: str | float | list[str] | None  # a class, a number or several classes; None if the model can't read the row
    probability: float | None  # of that class
    probabilities: dict[str, float] | None = field(default=None, repr=False)  # by class, if they were requested


class SavedRun:
    """Loads the record on construction, and the weights on first use."""

    def __init__(
        self,
        directory: Path,
        model: str | None = None,
        method: str | None = None,
        options: InferenceOptions | None = None,
    ) -> None:
        self.folder = find_only_run(directory)
        self.record = RunRecord.load(self.folder)
        if method and method != self.record.method and not is_custom_method(self.record.method):
            raise UserError(f"{self.folder} is a run of {self.record.method}, not of {method}. Omit --method")
        self.recipe = Recipe.deserialize(self.record.settings)
        task = Task.deserialize(self.record.task_definition)
        self.task = replace(task, objective=task.objective.with_calibration(self.record.calibration))
        self._model = model or self.record.model
        self._method_name = method
        self._options = options or InferenceOptions()
        self._lock = threading.Lock()  # guards the feature buffer and the CUDA graphs' static inputs

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        return f"SavedRun({str(self.folder)!r})"

    @property
    def scores(self) -> dict[str, dict[str, float]]:
        """Metric values by split, then by metric name."""
        scores: dict[str, dict[str, float]] = {}
        for metric in self.record.metrics:
            scores.setdefault(metric.split, {})[metric.metric] = metric.value
        return scores

    @cached_property
    def plan(self) -> InferencePlan:
        arguments = (self.record.method, self.method, self.task, self.recipe, self._options, self.record.uses_int8)
        return InferencePlan.create(self._unverified_pretrained, *arguments)

    @cached_property
    def _unverified_pretrained(self) -> PretrainedWeights:
        return PretrainedWeights(self._model, self.record.revision if self._model == self.record.model else None)

    @cached_property
    def pretrained(self) -> PretrainedWeights:
        record, pretrained = self.record, self._unverified_pretrained
        if pretrained.fingerprint != record.backbone_fingerprint:
            raise UserError(
                f"{self._model} differs from the backbone that this run was trained on, {record.model} as it "
                "was then. Specify that version with --model"
            )
        if record.tokenizer_fingerprint and pretrained.tokenizer_fingerprint != record.tokenizer_fingerprint:
            raise UserError(
                f"the tokenizer of {self._model} differs from the one that this run was trained with. Restore its "
                "files, or specify an unchanged copy of the model with --model"
            )
        return pretrained

    @cached_property
    def method(self) -> Method:
        """A stored import path is never imported: it would run code that the run's author chose."""
        stored_name = self.record.method
        if is_custom_method(stored_name) and not self._method_name:
            raise UserError(
                f"{self.folder} was trained with the custom method {stored_name!r}, which is imported only "
                "if you name it. If you trust that code, give it as --method, or as load(method=…)"
            )
        method_class = load_method_class(self._method_name or stored_name)
        options = self.record.settings["options"]
        if unknown_options := options.keys() - {option.name for option in fields(method_class)}:
            raise UserError(
                f"{method_class.__name__} lacks the option {min(unknown_options)!r}, "
                f"which {self.folder} was trained with"
            )
        return method_class(**method_class.deserialize_options(options))

    @cached_property
    def predictor(self) -> Predictor:
        return Predictor.load(
            self.folder / WEIGHTS_FILE, self.pretrained, self.method, self.task, self.recipe, self.plan
        )

    def log_plan(self, console: Console) -> None:
        if self.plan.message:
            console.log_info(self.plan.message)

    def compute_probabilities(self, columns: tuple[list[str], ...]) -> np.ndarray:
        """Return [rows, label words] probabilities. `columns` has a list of texts for each task prompt."""
        dataset = self._encode_columns(columns)
        return self._run_predictor(dataset, np.arange(len(dataset)))

    def _encode_columns(self, columns: tuple[list[str], ...]) -> TokenizedDataset:
        self.plan  # noqa: B018 (raises before the backbone's files are hashed)
        return self.pretrained.encode_texts(self.task, columns, self.recipe.max_length, self.recipe.truncation)

    def _run_predictor(self, dataset: TokenizedDataset, rows: np.ndarray) -> np.ndarray:
        with self._lock, limit_allocator(self.plan.device, self.plan.memory.allocator_limit_bytes):
            return self.task.objective.calibrate(self.predictor.compute_probabilities(dataset, rows))

    def predict(
        self, texts: Any, *, all_probabilities: bool = False, text_columns: str | Sequence[str] | None = None
    ) -> list[Prediction]:
        """Predict from a DataFrame, a Dataset or a list: of texts, or of pairs if the run was trained on pairs."""
        self.get_prediction_types(all_probabilities)
        rows, predictions = self._read_rows(texts, text_columns), []
        for start in range(0, len(rows), CHUNK_ROW_COUNT):
            columns = self.predict_dataset(self.encode_rows(rows[start : start + CHUNK_ROW_COUNT]), all_probabilities)
            values, probabilities = columns.pop("prediction"), columns.pop("probability", repeat(None))
            names = [name.removeprefix(PROBABILITY_PREFIX) for name in columns]
            for value, probability, *by_class in zip(values, probabilities, *columns.values(), strict=False):
                is_listed = all_probabilities and value is not None
                predictions.append(
                    Prediction(value, probability, dict(zip(names, by_class, strict=True)) if is_listed else None)
                )
        return predictions

    def evaluate(self, table: Any, **flags: Any) -> dict[str, Any]:
        """Score a labelled file, DataFrame or Dataset. `flags` say how to read it, as `label_column` does."""
        if unknown_names := flags.keys() - {"text_columns", "label_column", "encoding", "delimiter", "header"}:
            raise UserError(f"evaluate() has no keyword {min(unknown_names)!r}")
        if not (wrap_memory_table(table) or isinstance(table, str | PathLike)):
            raise UserError(f"evaluate() takes a path, a DataFrame or a Dataset, not a {type(table).__name__}")
        settings = Settings(**parse_flags(flags | {"eval_file": table}))
        assert settings.eval_file is not None
        arguments = (settings.eval_file, settings.text_columns, settings.label_column, settings.read_options)
        return self.evaluate_table(EvaluationInput(*arguments), Console(is_enabled=False))

    def evaluate_table(self, table: EvaluationInput, console: Console) -> dict[str, Any]:
        self.log_plan(console)
        table = replace(table, label_column=table.label_column or self.record.data_flags.get("label_column"))
        row_count = self.record.full_train_examples
        return evaluate_table(self.task, self.recipe.max_length, row_count, self.compute_probabilities, table, console)

    def _read_rows(self, texts: Any, text_columns: str | Sequence[str] | None) -> list[Sequence[str]]:
        if source := wrap_memory_table(texts):
            with open_table(source) as table:
                names = parse_flags({"text_columns": text_columns}).get("text_columns")
                indices = find_text_column_indices(table, self.task, names)
                return [[cells[index] for index in indices] for _, cells in table]
        rows = [(row,) if isinstance(row, str) else row for row in texts]
        field_count = len(self.task.prompts)
        has_valid_rows = all(
            isinstance(row, Sequence) and len(row) == field_count and all(isinstance(text, str) for text in row)
            for row in rows
        )
        # Iterating over a dict or another library's table gives its column names.
        if isinstance(texts, str | Mapping) or hasattr(texts, "columns") or not has_valid_rows:
            expected = "texts" if field_count == 1 else f"pairs {self.task.columns}"
            raise UserError(f"this run predicts from a list of {expected}, a pandas DataFrame or a datasets.Dataset")
        return rows

    def get_prediction_types(self, all_probabilities: bool) -> dict[str, type]:
        objective = self.task.objective
        if not all_probabilities:
            return objective.prediction_types
        if not len(objective.create_class_labels()):
            raise UserError("--all-probabilities needs classes, and this run predicts a number")
        return objective.prediction_types | {f"{PROBABILITY_PREFIX}{name}": float for name in objective.output_values}

    def encode_rows(self, rows: Sequence[Sequence[str]]) -> TokenizedDataset:
        return self._encode_columns(tuple([text.strip() for text in column] for column in zip(*rows, strict=True)))

    def predict_dataset(self, dataset: TokenizedDataset, all_probabilities: bool = False) -> dict[str, list[Any]]:
        """Return the columns of `get_prediction_types`. An unreadable row has None in each."""
        names = self.get_prediction_types(all_probabilities)
        columns: dict[str, list[Any]] = {name: [None] * len(dataset) for name in names}
        if len(rows := np.flatnonzero(~dataset.unreadable_rows)):
            probabilities = self._run_predictor(dataset, rows)
            results = list(self.task.objective.create_prediction_columns(probabilities).values())
            results += probabilities.T.tolist() if all_probabilities else []
            for column, values in zip(columns.values(), results, strict=True):
                for row, value in zip(rows.tolist(), values, strict=True):
                    column[row] = value
        return columns
