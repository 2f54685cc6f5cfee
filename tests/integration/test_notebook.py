"""`train` in a long-lived process whose output is a notebook's."""

import subprocess
import sys

SCRIPT = """
import io, os, random, signal, sys
import numpy as np, pandas as pd, torch
from dist_glue import api

def read_state():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    return dict(os.environ), handlers, generators, torch.get_num_threads(), torch.is_grad_enabled()

stdout, sys.stdout = sys.stdout, type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})()
frame = pd.DataFrame({"text": [f"the cat {'runs ' * count}" for count in range(30)], "label": ["a", "b"] * 15})
expected = read_state()
for settings in ({}, {"method": "lora", "zero": 3}, {"method": "unknown"}, {"seeds": 1}):
    try:
        api.train(model=sys.argv[1], train_file=frame, output=sys.argv[2], max_steps=2, calibrate=False, **settings)
    except api.UserError:
        assert settings == {"method": "unknown"}
    assert read_state() == expected, [actual == each for actual, each in zip(read_state(), expected)]
stdout.write(sys.stdout.getvalue())
"""


def test_repeated_calls_show_progress_and_leave_the_process_as_it_was(create_tiny_backbone, tmp_path):
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT, create_tiny_backbone("bert"), tmp_path], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "seed 1:   0%|" in result.stdout and result.stdout.count("Results are in") == 3
