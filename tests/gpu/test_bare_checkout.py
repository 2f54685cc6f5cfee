"""Training works in the environment of `make gpu-check`, where the package is not installed."""

import subprocess
import sys

from support.launching import ROOT, format_flags


def test_job_needs_no_datasets_no_installation_and_no_operator_probe(tiny_model, tmp_path):
    script = """
import importlib.metadata, sys
sys.modules["datasets"] = None
version = importlib.metadata.version
importlib.metadata.version = lambda name: version("absent" if name == "dist-glue" else name)
import deepspeed.ops
deepspeed.ops._probe_compatible_ops = None
from dist_glue import train
train.main(sys.argv[1:])
"""
    flags = format_flags(model=tiny_model, tasks="sample", max_steps=1, output=tmp_path)
    result = subprocess.run([sys.executable, "-c", script, *flags], cwd=ROOT, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
