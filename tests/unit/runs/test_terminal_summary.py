"""The summary table that a job prints when it ends."""

from support.synthetic_runs import build_record

from dist_glue.runs.records import Metric
from dist_glue.runs.terminal_summary import format_terminal_summary


def test_summary_lists_scores_samples_and_confusion_matrices():
    custom = build_record("mail", splits=["dev"], task_definition={"classes": ["spam", "ok\x1b"]})
    custom.metrics.append(Metric("dev", "macro_f1", 47.25, 500, 500))
    custom.confusion = {"dev": [[200, 50], [200, 50]]}
    many_classes = build_record(
        "bank", splits=["dev"], task_definition={"classes": list("abcdefghijk")}, confusion={"dev": [[1]]}
    )
    text = format_terminal_summary([build_record(scored_count=100, train_examples=400), custom, many_classes])
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert lines[1] == "google-t5/t5-base sherl cola 0 50.0* (100 of 500) - 60.0* (100 of 500) 0.85% 3.00 12"
    assert lines[2] == "google-t5/t5-base sherl mail 0 50.0 (500) 47.2 - 0.85% 3.00 12"
    assert "* cola: trained on 400 of 8,000 rows" in lines
    assert lines[-3:] == ["true \\ predicted spam ok", "spam 200 50", "ok 200 50"]


def test_summary_lists_memory_settings_of_each_peak():
    lora = build_record(method="lora", zero_stage=3, execution={"max_tokens": "512"})
    lines = format_terminal_summary([lora, build_record()]).splitlines()
    assert "3.00 [1]" in lines[1] and "3.00 [2]" in lines[2]
    assert lines[4] == "  [1] measured with device=gpu, world_size=1, zero_stage=3, max_tokens=512"
