"""The names of the built-in tasks and splits. Unlike the task definitions, they can be imported without numpy."""

GLUE_TASK_NAMES = ("cola", "sst2", "mrpc", "qqp", "mnli", "qnli", "rte", "stsb")  # in the published table's order
SAMPLE = "sample"
SPLITS = ("dev", "dev_mismatched", "selection", "paper_test")
