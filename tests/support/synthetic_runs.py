"""Builds run records and run directories with synthetic results, without training."""

from dataclasses import replace
from itertools import count

from dist_glue.runs.records import STEP_COLUMNS, MemoryPeak, Metric, RunRecord

MEMORY_UNIT_BYTES = 1000 * 2**20
RUN_NUMBERS = count()
BF16, FP32 = {"products": "torch.bfloat16"}, {"products": "torch.float32"}


def build_peaks(train_peak=3.0, rank=0, cpu=False):
    device, reserved = ("cpu", None) if cpu else (f"cuda:{rank}", 9 * MEMORY_UNIT_BYTES)
    sizes = {"load": (1, 0.9), "train": (train_peak, 0.8), "eval": (2, 0.1)}
    return [
        MemoryPeak(
            rank, "node", device, phase, int(peak * MEMORY_UNIT_BYTES), reserved, int(weights * MEMORY_UNIT_BYTES)
        )
        for phase, (peak, weights) in sizes.items()
    ]


def build_record(task="cola", score=60.0, *, scored_count=500, splits=("dev", "paper_test"), **changes):
    """The `dev` score is `score` - 10."""
    default_record = RunRecord(
        run_id=f"run{next(RUN_NUMBERS):04}",
        model="google-t5/t5-base",
        method="sherl",
        task=task,
        seed=0,
        recipe="default",
        settings={"epochs": 3, "seed": changes.get("seed", 0)},
        overrides={},
        task_definition={},
        backbone_fingerprint="base",
        backbone_params=2000,
        data_fingerprint=f"data-{task}",
        train_examples=8000,
        full_train_examples=8000,
        truncated_examples=0,
        status="finished",
        trainable_params=17,
        inference_bytes=MEMORY_UNIT_BYTES // 2,
        seconds=12.0,
        metrics=[Metric(split, "score", score - 10 * (split == "dev"), scored_count, 500) for split in splits],
        memory=build_peaks(),
    )
    return replace(default_record, **changes)


def build_custom_record(path, fingerprint, score, **changes):
    data_files = {"train": path} if path else {}
    return build_record(
        "train", score + 10, splits=["dev"], data_files=data_files, data_fingerprint=fingerprint, **changes
    )


def save_runs(output_directory, *records, step_count=0):
    for record in records:
        directory = output_directory / record.run_id
        directory.mkdir(parents=True)
        record.save(directory)
        if step_count:
            lines = [",".join(STEP_COLUMNS), *(f"{step},0,{step / 10},0.1,1,9" for step in range(1, step_count + 1))]
            (directory / "steps.csv").write_text("\n".join(lines) + "\n")


def select_columns(rows, *columns):
    return [tuple(row[column] for column in columns) for row in rows]
