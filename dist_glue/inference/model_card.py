"""The model card of an export. It names no local path, as it may be published."""

from pathlib import Path

import yaml

from dist_glue.config.parsers import format_value
from dist_glue.runs.execution import get_compute_dtype
from dist_glue.runs.labels import get_resolved_settings
from dist_glue.runs.records import RunRecord
from dist_glue.utils.text import escape_markdown, format_row_count

MODEL_CARD_FILE = "README.md"


def format_model_card(record: RunRecord, library_name: str) -> str:
    metadata = {"library_name": library_name, "tags": ["dist-glue", "text-classification"]}
    if record.revision:
        metadata["base_model"] = record.model
    run = {
        "Id": record.run_id,
        "Method": record.method,
        "Backbone": record.public_model_name,
        "Revision": record.revision,
        "Recipe": record.recipe,
        "Seed": record.seed,
        "Precision in training": get_compute_dtype(record),
        "Trainable parameters": f"{record.trainable_params:,}",
        "Finished": record.finished_at,
        "Versions": ", ".join(f"{name} {version}" for name, version in record.versions.items()),
    }
    resolved = get_resolved_settings(record)
    settings = {name: text for name, text in resolved.items() if name in record.settings or name.startswith("options.")}
    source = record.config.get("data") or record.data_flags.get("data")
    data = {
        "Task": record.task,
        "Source": Path(source).name if source and Path(source).is_absolute() else source,
        **{f"File of {part} rows": Path(path).name for part, path in record.data_files.items()},
        "Training rows": format_row_count(record.train_examples, record.full_train_examples),
        "Hash of the rows": record.data_fingerprint,
    }
    scores = [
        (metric.split, metric.metric, f"{metric.value:.4g}", format_row_count(metric.examples, metric.full_examples))
        for metric in record.metrics
    ]
    title = escape_markdown(record.run_name or f"{record.public_model_name} on {record.task}, with {record.method}")
    sections = [f"---\n{yaml.safe_dump(metadata)}---", f"# {title}", "`task.json` describes the input and the labels."]
    for heading, fields in (("Run", run), ("Data", data), ("Settings", settings)):
        rows = [(name, format_value(value)) for name, value in fields.items() if value is not None]
        sections += [f"## {heading}", _format_table(("Name", "Value"), rows)]
    sections += ["## Scores", _format_table(("Split", "Metric", "Value", "Rows"), scores)]
    return "\n\n".join(sections) + "\n"


def _format_table(header: tuple[str, ...], rows: list) -> str:
    lines = [header, ["---"] * len(header), *(map(escape_markdown, row) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
