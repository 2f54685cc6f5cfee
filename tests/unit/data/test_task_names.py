"""The task names that reports use."""

from dist_glue.data.task_names import GLUE_TASK_NAMES
from dist_glue.data.tasks import GLUE


def test_task_names_match_task_definitions_in_order():
    assert tuple(GLUE) == GLUE_TASK_NAMES
