"""The settings that identify a table's rows, and filters on them."""

from collections.abc import Sequence
from dataclasses import replace

from dist_glue.errors import UserError, create_unknown_name_error
from dist_glue.reporting.grouping import Result
from dist_glue.runs.labels import OPTION_LABEL_PREFIX, create_sort_key, get_overrides, get_resolved_settings
from dist_glue.runs.records import RunRecord
from dist_glue.utils.collections import group_by

# A run without steps is the same for any value of these.
TRAINING_SETTINGS = (
    *("lr", "epochs", "max_steps", "warmup_steps", "lr_scheduler", "weight_decay", "max_grad_norm"),
    *("dropout", "average_weights"),
)


def label_results(results: list[Result]) -> list[Result]:
    """Set each result's `settings`: its overrides, and its value of each setting that varies within any method."""
    overrides = {id(result): get_overrides(result.record) for result in results}
    by_method = group_by(results, lambda result: result.record.method).values()
    swept_names = {
        name
        for members in by_method
        for name in {name for result in members for name in overrides[id(result)]}
        if len({overrides[id(result)].get(name) for result in members}) > 1
    }
    for members in by_method:
        for name in swept_names:
            if name in TRAINING_SETTINGS and members[0].record.settings.get("steps") == 0:
                for result in members:
                    overrides[id(result)].pop(name, None)
                continue
            defaulted = [result for result in members if name not in overrides[id(result)]]
            if text := _describe_default(name, defaulted):
                for result in defaulted:
                    overrides[id(result)][name] = text
    return [replace(result, settings=frozenset(overrides[id(result)].items())) for result in results]


def _describe_default(name: str, results: list[Result]) -> str:
    """Return its value, each task's if they differ, or an empty string if these runs lack the setting."""
    pairs = {(result.column, text) for result in results if (text := get_resolved_settings(result.record).get(name))}
    if len(pairs) > len(dict(pairs)):  # it depends on another swept setting
        return "default"
    return "/".join(sorted({text for _, text in pairs}, key=create_sort_key))


def resolve_setting_name(text: str, records: Sequence[RunRecord], flag: str) -> str:
    """An option is `width`, `set.width` or `options.width`."""
    name = text.strip().replace("-", "_").replace("set.", OPTION_LABEL_PREFIX)
    known_names = {known for record in records for known in get_resolved_settings(record) | get_overrides(record)}
    for candidate in (name, OPTION_LABEL_PREFIX + name):
        if candidate in known_names:
            return candidate
    overridden = sorted(
        {known.removeprefix(OPTION_LABEL_PREFIX) for record in records for known in get_overrides(record)}
    )
    raise UserError(f"{flag}: {create_unknown_name_error('setting', text, overridden)}")


def filter_records(
    records: list[RunRecord], methods: Sequence[str], run_names: Sequence[str], conditions: Sequence[str]
) -> list[RunRecord]:
    """Each condition is NAME=VALUE. Those with one name are alternatives, and a run without that setting is kept."""
    selected = records
    for kind, attribute, names in (("method", "method", methods), ("run name", "run_name", run_names)):
        known_names = dict.fromkeys(filter(None, (getattr(record, attribute) for record in records)))
        if unknown_names := [name for name in names if name not in known_names]:
            raise create_unknown_name_error(kind, unknown_names[0], known_names)
        selected = [record for record in selected if not names or getattr(record, attribute) in names]
    pairs = [condition.partition("=")[::2] for condition in conditions]
    if invalid_names := [name for name, value in pairs if not value]:
        raise UserError(f"--where expects NAME=VALUE, not {invalid_names[0]!r}")
    for name, members in group_by(pairs, lambda pair: resolve_setting_name(pair[0], records, "--where")).items():
        keys = {create_sort_key(value.strip()) for _, value in members}
        values = [_get_value(record, name) for record in selected]
        if not any(value and create_sort_key(value) in keys for value in values):
            listing = "; ".join(sorted(set(filter(None, values)), key=create_sort_key))
            raise UserError(f"--where {'='.join(members[0])}: no run has that value. The runs have: {listing}")
        pairs_with_value = zip(selected, values, strict=True)
        selected = [record for record, value in pairs_with_value if not value or create_sort_key(value) in keys]
    if not selected:
        raise UserError("no run has both that --method and that --run-name")
    return selected


def _get_value(record: RunRecord, name: str) -> str | None:
    if name in TRAINING_SETTINGS and record.settings.get("steps") == 0:
        return None
    return (get_resolved_settings(record) | get_overrides(record)).get(name)
