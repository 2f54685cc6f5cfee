"""The directories, columns and sizes of GLUE's official download."""

from dataclasses import dataclass

from dist_glue.data.tasks import GLUE


@dataclass(frozen=True)
class OfficialTask:
    """A task in the official download."""

    directory: str
    text_columns: tuple[str, ...]  # in the order of the task's prompts
    label_column: str
    labels: tuple[str, ...]  # each class's cell in the files and in a submission
    sizes: dict[str, int]


_PAIR_COLUMNS, _DIGIT_LABELS = ("sentence1", "sentence2"), ("0", "1")
OFFICIAL_TASKS = {
    "cola": OfficialTask("CoLA", ("sentence",), "label", _DIGIT_LABELS, {"train": 8_551, "dev": 1_043}),
    "sst2": OfficialTask("SST-2", ("sentence",), "label", _DIGIT_LABELS, {"train": 67_349, "dev": 872}),
    "mrpc": OfficialTask("MRPC", ("#1 String", "#2 String"), "Quality", _DIGIT_LABELS, {"train": 3_668, "dev": 408}),
    "qqp": OfficialTask(
        "QQP", ("question1", "question2"), "is_duplicate", _DIGIT_LABELS, {"train": 363_846, "dev": 40_430}
    ),
    "mnli": OfficialTask(
        "MNLI",
        ("sentence2", "sentence1"),
        "gold_label",
        GLUE["mnli"].objective.label_words,
        {"train": 392_702, "dev": 9_815, "dev_mismatched": 9_832},
    ),
    "qnli": OfficialTask(
        "QNLI", ("question", "sentence"), "label", GLUE["qnli"].objective.label_words, {"train": 104_743, "dev": 5_463}
    ),
    "rte": OfficialTask("RTE", _PAIR_COLUMNS, "label", GLUE["rte"].objective.label_words, {"train": 2_490, "dev": 277}),
    "stsb": OfficialTask("STS-B", _PAIR_COLUMNS, "score", (), {"train": 5_749, "dev": 1_500}),
}
