"""A run's row in TensorBoard's HParams table.

TensorBoard takes the table's columns from one arbitrary run, so every run declares the same columns, with the same
types. By default it displays the first five metrics, and five hyperparameters, starting with those marked `differs`.
"""

from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2

from dist_glue.config.recipes import OPTIONAL_KEYS, RECIPE_SCHEMA, Recipe
from dist_glue.runs.execution import get_compute_dtype, get_peak_bytes
from dist_glue.runs.records import RunRecord

MEBIBYTE = 2**20
EXECUTION_KEYS = ("max_tokens", "checkpointing", "offload", "cache", "cuda_graphs", "stream_backbone")
_DISPLAYED_HYPERPARAMETERS = ("method", "task", "seed", "lr", "zero_stage")
_TAG_PREFIX = "hparams/"


def build_hparams_summary(record: RunRecord) -> Summary:
    """torch's `hparams` can't set `differs`, which leaves the alphabetically first hyperparameters displayed."""
    experiment, session = api_pb2.Experiment(), plugin_data_pb2.SessionStartInfo()
    for name, value in _get_hyperparameters(record).items():
        is_text = isinstance(value, str)
        setattr(session.hparams[name], "string_value" if is_text else "number_value", value)
        data_type = api_pb2.DATA_TYPE_STRING if is_text else api_pb2.DATA_TYPE_FLOAT64
        experiment.hparam_infos.add(name=name, type=data_type, differs=name in _DISPLAYED_HYPERPARAMETERS)
    for tag in get_hparams_metrics(record):
        experiment.metric_infos.add(name=api_pb2.MetricName(tag=tag), display_name=tag.removeprefix(_TAG_PREFIX))
    contents = {
        metadata.EXPERIMENT_TAG: plugin_data_pb2.HParamsPluginData(experiment=experiment),
        metadata.SESSION_START_INFO_TAG: plugin_data_pb2.HParamsPluginData(session_start_info=session),
    }
    summary = Summary()
    for tag, content in contents.items():
        summary.value.add(tag=tag, metadata=metadata.create_summary_metadata(content), tensor=metadata.NULL_TENSOR)
    return summary


def get_hparams_metrics(record: RunRecord) -> dict[str, float | None]:
    """Return the metrics by scalar tag. The score of a split that the run didn't evaluate is None."""
    scores = {metric.split: metric.value for metric in record.metrics if metric.metric == "score"}
    metrics = {
        "dev_score": scores.get("dev"),
        "train_memory_MiB": get_peak_bytes(record) / MEBIBYTE,
        "seconds": record.seconds,
        "trainable_params": record.trainable_params,
        "paper_test_score": scores.get("paper_test"),
        "trainable_percent": record.trainable_percent,
        "backbone_params": record.backbone_params,
        "test_memory_MiB": record.inference_bytes / MEBIBYTE,
        "selection_score": scores.get("selection"),
        "dev_mismatched_score": scores.get("dev_mismatched"),
    }
    return {_TAG_PREFIX + name: value for name, value in metrics.items()}


def _get_hyperparameters(record: RunRecord) -> dict[str, float | str]:
    stored = record.serialize()
    values = {key: stored[key] for key in ("method", "task", "seed", "model", "recipe", "world_size", "zero_stage")}
    defaults = {key: getattr(Recipe, key) for key in OPTIONAL_KEYS} | {"class_weights": False}
    values |= {key: record.settings.get(key, defaults.get(key, False)) for key in RECIPE_SCHEMA.attribute_by_key}
    # One column for all `--set` keys, which differ between methods.
    values["options"] = ", ".join(f"{name}={value}" for name, value in record.settings["options"].items())
    values |= {key: record.execution.get(key, "") for key in EXECUTION_KEYS}
    values["compute_dtype"] = get_compute_dtype(record)
    values["run_name"] = record.run_name or ""
    values["train_file"] = record.data_files.get("train", "")
    return {key: str(value).lower() if isinstance(value, bool) else value for key, value in values.items()}
