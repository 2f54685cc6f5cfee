"""The watchdog's message, from each rank's status: [kind, detail, node, collective count]."""

from dist_glue.distributed.watchdog import format_failure


def test_message_names_rank_unless_every_rank_has_same_cause():
    rejected, waiting = ["rejected", "no such file", 0, 5], ["waiting", "", 0, 6]
    assert format_failure({0: rejected, 1: rejected}, 2) == "no such file"
    assert format_failure({0: waiting, 1: waiting, 2: rejected}, 3) == "rank 2: no such file"
    assert format_failure({0: waiting, 2: waiting}, 3).startswith("rank 1 died")


def test_stalled_rank_has_fewest_collectives():
    """Under NCCL, the healthy rank waits in dist_glue's code, at its next synchronization."""
    statuses = {0: ["running", "trainer.py, line 121", 0, 41], 1: ["running", "loader.py, line 7", 0, 40]}
    assert format_failure(statuses, 2).startswith("rank 1 stalled at loader.py, line 7")
