"""The training flags. Each is declared once, for the command line, YAML files and the Python API."""

import argparse
import os
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self, get_args

from dist_glue.config import grid
from dist_glue.config.parsers import (
    Parser,
    create_choice_parser,
    create_list_parser,
    create_number_parser,
    format_value,
    parse_bool,
    parse_count,
    parse_delimiter,
    parse_encoding,
    parse_method_name,
    parse_path,
    parse_precision,
    parse_separator,
)
from dist_glue.config.repeated_run import GLUE_DATA, RepeatedRun
from dist_glue.config.schedules import DECAY_FUNCTIONS
from dist_glue.config.sources import OPTION_PREFIX, Axes, Source, read_sources
from dist_glue.data.tables.memory_table import TableSource, wrap_memory_table
from dist_glue.data.tables.read_options import ReadOptions
from dist_glue.data.task_names import GLUE_TASK_NAMES, SAMPLE
from dist_glue.errors import UserError, create_unknown_name_error
from dist_glue.objectives.label_parsing import LabelKind

DEFAULT_MODEL = "google-t5/t5-large"
TRACKER_NAMES = ("wandb", "mlflow")
# They change neither a run's memory nor its batches.
OPTIMIZER_SETTINGS = ("lr", "warmup_steps", "lr_scheduler", "weight_decay", "max_grad_norm")
MIN_LENGTH, MAX_LENGTH = 8, 4096  # attention's memory is quadratic in it


def define_flag(default: Any, parse: Parser, help_text: str, **metadata: bool) -> Any:
    return field(default=default, metadata={"parse": parse, "help": help_text, **metadata})


def define_file_flag(default: Any, parse: Parser, help_text: str) -> Any:
    """Define a flag for reading --train-file. A run records it, so that reports can repeat the command."""
    return define_flag(default, parse, help_text, reads_file=True)


def define_result_flag(default: Any, parse: Parser, help_text: str) -> Any:
    """Define a flag that changes the result. A run records it if it differs from `default`."""
    return define_flag(default, parse, help_text, affects_result=True)


_parse_tasks = create_list_parser(create_choice_parser("task", *GLUE_TASK_NAMES, SAMPLE))
_parse_splits = create_list_parser(create_choice_parser("split", "dev", "selection", "paper_test"))


@dataclass(frozen=True)
class Settings:
    """A value of None is resolved from the recipe or the hardware. Field names are stored in `run.json`."""

    method: tuple[str, ...] = define_flag(
        ("sherl",), create_list_parser(parse_method_name), "names, listed below, or package.module:Class"
    )
    model: str | None = define_flag(
        None, str, f"a hub name or directory; by default {DEFAULT_MODEL}, or for --train-file what suits its rows"
    )
    revision: str | None = define_flag(None, str, "of --model on the hub: a commit, a branch or a tag")
    tasks: tuple[str, ...] = define_flag(GLUE_TASK_NAMES, _parse_tasks, f"GLUE's, or {SAMPLE}")
    seeds: tuple[int, ...] = define_flag(
        (0,), create_list_parser(create_number_parser(int, 0, 2**31)), "one run for each"
    )
    data: str = define_flag(GLUE_DATA, str, "GLUE on the hub, a local copy, or the official TSV files [DIST_GLUE_DATA]")
    output: Path = define_flag(
        Path("runs"), parse_path, "the same command resumes unfinished runs and skips finished ones"
    )
    run_name: str | None = define_flag(None, str, "the label of these runs in reports and trackers")
    report_to: tuple[str, ...] = define_flag(
        (),
        create_list_parser(create_choice_parser("tracker", *TRACKER_NAMES, "tensorboard")),
        "trackers beside TensorBoard: wandb, mlflow",
    )

    train_file: TableSource | None = define_flag(None, parse_path, "a custom task: CSV, TSV, JSON, Parquet or Arrow")
    eval_file: TableSource | None = define_flag(
        None, parse_path, "its eval rows; by default a fraction of --train-file"
    )
    text_columns: tuple[str, ...] | None = define_file_flag(None, create_list_parser(str), "one column's name, or two")
    label_column: str | None = define_file_flag(None, str, "the label column's name")
    label_kind: LabelKind = define_file_flag(
        "auto", create_choice_parser("kind", *get_args(LabelKind)), "auto, classes, number or multi"
    )
    label_separator: str | None = define_file_flag(
        None, parse_separator, "between the labels in a cell, for --label-kind multi"
    )
    encoding: str = define_file_flag("utf-8", parse_encoding, "of a text file, such as cp1252 or utf-16")
    delimiter: str | None = define_file_flag(None, parse_delimiter, "one character, or tab; by default it is detected")
    header: bool | None = define_file_flag(
        None, parse_bool, "whether a text file has one; without it, columns are named 1, 2, …"
    )

    recipe: str = define_flag(
        "default", create_choice_parser("recipe", "default", "paper"), "default or paper; other flags override it"
    )
    init_from: Path | None = define_result_flag(None, parse_path, "start from this run's weights, model and method")
    labels: str | None = define_result_flag(
        None, create_choice_parser("labels", "words", "digits"), "the label tokens: words or digits"
    )
    epochs: int | None = define_result_flag(None, parse_count, "passes over the training rows")
    max_steps: int | None = define_result_flag(
        None, parse_count, "optimizer steps; with --epochs, the smaller limit applies"
    )
    lr: float | None = define_result_flag(
        None, create_number_parser(float, 1e-12), "the peak learning rate; A,B runs both"
    )
    warmup_steps: int | None = define_result_flag(None, create_number_parser(int, 0), "steps before the peak")
    lr_scheduler: str | None = define_result_flag(
        None, create_choice_parser("scheduler", *DECAY_FUNCTIONS), f"{', '.join(DECAY_FUNCTIONS)}; by default linear"
    )
    weight_decay: float | None = define_result_flag(
        None, create_number_parser(float, 0), "AdamW's, of all weights but biases and norms; by default 0"
    )
    max_grad_norm: float | None = define_result_flag(
        None, create_number_parser(float, 0), "gradients are clipped to it; by default 1, and 0 disables clipping"
    )
    dropout: float = define_result_flag(0.1, create_number_parser(float, 0, 0.9), "0 disables all dropout")
    average_weights: bool | None = define_result_flag(
        None, parse_bool, "keep the mean of the weights over the run, not the last"
    )
    max_length: int | None = define_result_flag(
        None, create_number_parser(int, MIN_LENGTH, MAX_LENGTH), "tokens in a row"
    )
    batch_size: int | None = define_result_flag(None, parse_count, "the global batch size, for any number of ranks")
    class_weights: str | None = define_result_flag(
        None, create_choice_parser("weighting", "balanced"), "balanced: every class counts equally in the loss"
    )
    calibrate: bool | None = define_result_flag(
        None, parse_bool, "fit the probabilities to held-out training rows; the default for --train-file"
    )
    ensemble: bool | None = define_result_flag(
        None, parse_bool, "average a side network with a classifier on pooled taps; the default for --train-file"
    )
    options: Mapping[str, str] = field(default_factory=dict)  # --set
    backbone_bits: int | None = define_result_flag(
        None, create_choice_parser("size", 8, 16, 32), "of each frozen weight: 8, 16 or 32"
    )
    backbone_dropout: bool = define_result_flag(
        False, parse_bool, "dropout in a side method's backbone; disables the cache"
    )
    precision: str = define_result_flag(
        "auto", parse_precision, "of matmuls: auto, fp32, bf16, or int8 in the frozen backbone on a CPU"
    )
    max_train_examples: int | None = define_result_flag(None, parse_count, "train on a fixed random sample")
    max_eval_examples: int | None = define_result_flag(None, parse_count, "score a fixed random sample")
    splits: tuple[str, ...] | None = define_result_flag(None, _parse_splits, "to score: dev, selection, paper_test")

    zero: int | None = define_flag(
        None, create_choice_parser("stage", 0, 1, 2, 3), "the ZeRO stage; by default the fastest that fits"
    )
    ds_config: Path | None = define_flag(None, parse_path, "a DeepSpeed file, or the name of one in ds_configs/")
    max_tokens: int | None = define_flag(None, parse_count, "a micro-batch's token budget; lower it to save memory")
    device_gb: float | None = define_flag(
        None, create_number_parser(float, 0.1), "GiB that each device's memory stays under; by default what is free"
    )
    stream_backbone: bool | None = define_flag(
        None, parse_bool, "read each frozen block from disk when it runs; by default if the job doesn't fit otherwise"
    )
    cuda_graphs: bool | None = define_flag(None, parse_bool, "replay each step as a CUDA graph; the default on a GPU")
    checkpointing: bool | None = define_flag(
        None, parse_bool, "recompute the backbone's activations in the backward pass; by default if memory is short"
    )
    seeds_together: int = define_flag(4, parse_count, "runs of a side method trained on one backbone forward pass")
    shuffle_by_seed: bool | None = define_flag(
        None, parse_bool, "give each seed of a side method its own row order; by default if features are cached"
    )
    cache_dir: Path | None = define_flag(None, parse_path, "the feature cache; by default in your cache directory")
    cache_gb: float | None = define_flag(
        None, create_number_parser(float, 0), "its budget; 0 disables it; by default 30%% of free space"
    )
    save_every: int | None = define_flag(
        None, parse_count, "steps between checkpoints, besides every epoch and five minutes"
    )
    timeout: float = define_flag(600.0, create_number_parser(float, 5), "seconds that a rank waits for the others")

    # The rest are derived from the flags.
    variants: tuple["Settings", ...] = ()  # of a grid, whose other fields are those of its first point
    swept_names: tuple[str, ...] = ()  # of a variant: the settings, and each `set.NAME`, that have several values
    shared_options: frozenset[str] = frozenset()  # of a variant: those of `options` that may be another method's
    base_options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by method: a stored run's
    repeated_run: RepeatedRun | None = None  # if no other source changes its result
    deepspeed_config: dict[str, Any] | None = None  # None if neither a flag nor Accelerate determines a stage
    command: str = field(default="", compare=False)

    @classmethod
    def from_values(cls, values: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> Self:
        """`values` are text, numbers or lists, and may include `config`, `set`, `sweep` and `per_method`."""
        boolean_names = [name for name, flag in FLAGS.items() if flag["parse"] is parse_bool]
        sources = [_parse_source(source) for source in read_sources(values, boolean_names)]
        base = parse_flags(defaults or {}) | _get_repetition_fields(sources)
        axes = grid.merge_axes(sources)
        job = cls._from_point(base | next(grid.iterate_points(axes)))
        if not any(source.per_method for source in sources) and all(len(items) == 1 for items in axes.values()):
            return job
        grid.check_per_method(sources, job.method)
        grids = {method: grid.merge_axes(sources, method) for method in job.method} or {"": axes}
        grid.check_run_count(list(grids.values()), len(cls.tasks))
        variants = []
        for method, axes in grids.items():
            names = tuple(name for name, items in axes.items() if len(items) > 1)
            for point in grid.iterate_points(axes):
                variant = cls._from_point(base | point | ({"method": (method,)} if method else {}))
                shared_options = frozenset(variant.options.keys() - grid.list_own_options(sources, method))
                variants.append(replace(variant, swept_names=names, shared_options=shared_options))
        return replace(job, variants=tuple(variants))

    @classmethod
    def _from_point(cls, point: dict[str, Any]) -> Self:
        parsed = {name: value for name, value in point.items() if not name.startswith(OPTION_PREFIX)}
        options = {name.removeprefix(OPTION_PREFIX): value for name, value in point.items() if name not in parsed}
        if "train_file" in parsed and "tasks" in parsed:
            raise UserError("pass --train-file or --tasks, not both")
        for name in ("eval_file", *FILE_FLAGS):
            if name in parsed and "train_file" not in parsed:
                raise UserError(f"{format_flag_name(name)} needs --train-file")
        if "label_separator" in parsed and parsed.get("label_kind") in ("classes", "number"):
            raise UserError(f"--label-separator needs --label-kind multi, not {parsed['label_kind']}")
        if "revision" in parsed and "train_file" in parsed and "model" not in parsed:
            raise UserError("--revision needs --model")
        if "init_from" in parsed:
            parsed.setdefault("method", ())  # `apply_initial_run` sets it
        return cls(**parsed, options=options)

    def split_methods(self) -> list["Settings"]:
        if len(self.method) == 1:
            return [self]
        return [replace(self, method=(name,), shared_options=frozenset(self.options)) for name in self.method]

    def create_key(self, *ignored_names: str) -> Hashable:
        """Equal for variants that differ only in `ignored_names`, in their seeds or in their label."""
        names = [name for name in (*FLAGS, "options") if name not in (*ignored_names, "seeds", "run_name")]
        return tuple(frozenset(self.options.items()) if name == "options" else getattr(self, name) for name in names)

    def get_overrides(self) -> dict[str, Any]:
        """Return the flags that make the result differ from the recipe's."""
        return self._get_non_default_values(_select_flags("affects_result"))

    def get_data_flags(self) -> dict[str, str]:
        """Return the non-default flags that select and parse the data, other than the tasks and the files' paths."""
        values = self._get_non_default_values(FILE_FLAGS if self.train_file else ["data"])
        if "data" in values and parse_path(self.data).exists():
            values["data"] = parse_path(self.data).absolute()
        return {name: format_value(value) for name, value in values.items()}

    @property
    def model_name(self) -> str:
        """For --train-file, a job first sets `model` to its choice."""
        return self.model or DEFAULT_MODEL

    @property
    def read_options(self) -> ReadOptions:
        return ReadOptions(self.encoding, self.delimiter, self.header)

    @property
    def cache_bytes(self) -> int | None:
        return None if self.cache_gb is None else int(self.cache_gb * 1e9)

    @property
    def device_bytes(self) -> int | None:
        return None if self.device_gb is None else int(self.device_gb * 2**30)

    @property
    def cache_directory(self) -> Path:
        return self.cache_dir or parse_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "dist_glue"

    def _get_non_default_values(self, names: list[str]) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names if getattr(self, name) != getattr(Settings, name)}


FLAGS = {item.name: item.metadata for item in fields(Settings) if item.metadata}


def _select_flags(metadata_key: str) -> list[str]:
    return [name for name, flag in FLAGS.items() if flag.get(metadata_key)]


FILE_FLAGS = _select_flags("reads_file")


def _parse_source(source: Source) -> Source:
    per_method = {method: _parse_axes(axes) for method, axes in source.per_method.items()}
    return replace(source, axes=_parse_axes(source.axes), per_method=per_method)


def _parse_axes(axes: Axes) -> Axes:
    """Options stay text, as only their method can parse them."""

    def parse_value(name: str, value: Any) -> Any:
        if value is None:
            return None
        return format_value(value) if name.startswith(OPTION_PREFIX) else _parse_flag(name, value)

    return {name: tuple(dict.fromkeys(parse_value(name, item) for item in items)) for name, items in axes.items()}


def _get_repetition_fields(sources: list[Source]) -> dict[str, Any]:
    """Return what `Settings` takes from a stored run beyond its flags. Drop those that other sources make invalid."""
    source = next((source for source in reversed(sources) if source.repeated_run), None)
    if source is None or (run := source.repeated_run) is None:
        return {}
    others = [axes for other in sources if other is not source for axes in (other.axes, *other.per_method.values())]
    given_names = {name for axes in others for name in axes}
    if message := run.find_missing_flag(given_names):
        raise UserError(f"--config {run.path}: {message}")
    dropped_names = ["revision"] * ("model" in given_names) + ["tasks"] * ("train_file" in given_names)
    if "method" in given_names and grid.merge_axes(sources)["method"] != source.axes["method"]:
        dropped_names += [name for name in source.axes if name.startswith(OPTION_PREFIX)]
    for name in dropped_names:
        source.axes.pop(name, None)
    is_unchanged = not given_names - {*grid.UNSWEEPABLE_SETTINGS, "seeds", "data"}
    is_unchanged &= grid.merge_axes(sources)["method"] == source.axes["method"]
    base_options = {run.stored["method"]: run.stored["settings"]["options"]}
    return {
        "base_options": {} if {"model", "recipe"} & given_names else base_options,
        "repeated_run": run if is_unchanged else None,
    }


def parse_flags(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return keywords for `Settings`. Values of None are dropped, and `data` defaults to DIST_GLUE_DATA."""
    explicit = {name: value for name, value in values.items() if value is not None}
    environment = {"data": os.environ["DIST_GLUE_DATA"]} if os.environ.get("DIST_GLUE_DATA") else {}
    return {name: _parse_flag(name, value) for name, value in (environment | explicit).items()}


def _parse_flag(name: str, value: Any) -> Any:
    if name not in FLAGS:
        raise create_unknown_name_error("setting", name, [*FLAGS, "set", "sweep", "per_method"])
    try:
        table = wrap_memory_table(value) if name in ("train_file", "eval_file") else None
        return table or FLAGS[name]["parse"](format_value(value))
    except UserError as error:
        raise UserError(f"{format_flag_name(name)}: {error}") from None


def format_flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_flags(parser: argparse.ArgumentParser, names: Collection[str]) -> None:
    for name in names:
        flag, default = FLAGS[name], getattr(Settings, name)
        if flag["parse"] is parse_bool:
            parser.add_argument(format_flag_name(name), action=argparse.BooleanOptionalAction, help=flag["help"])
        else:
            suffix = "" if default in (None, ()) else f" (default: {format_value(default)})"
            parser.add_argument(format_flag_name(name), metavar="…", help=flag["help"] + suffix)


def add_training_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        action="append",
        metavar="FILE",
        help="YAML, or a run.json to repeat; later files, then flags, override it",
    )
    parser.add_argument("--set", action="append", metavar="NAME=VALUE", help="an option of the method")
    add_flags(parser, FLAGS)
