"""The signal handlers of `exit_on_termination`."""

import signal

from dist_glue.utils.signals import exit_on_termination


def test_sighup_stays_ignored_under_nohup():
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with exit_on_termination():
        handler = signal.getsignal(signal.SIGHUP)
    signal.signal(signal.SIGHUP, previous_handler)
    assert handler == signal.SIG_IGN
