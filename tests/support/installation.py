"""Installs the package as users do, and runs it outside the checkout."""

import os
import shutil
import subprocess
import sys

from support.launching import ROOT, format_flags
from support.outputs import read_csv

SOURCE_NAMES = ("pyproject.toml", "README.md", ".gitignore", "dist_glue", "ds_configs")


def run_command(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def copy_sources(directory):
    directory.mkdir()
    for name in SOURCE_NAMES:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, directory / name)
    return directory


def install_package(requirement, site_directory):
    pip_install = (sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation")
    run_command(*pip_install, "--target", site_directory, requirement)


def assert_installed_package_trains(site_directory, model):
    """The job needs the package's data files: the sample task and the DeepSpeed configurations."""
    options = {"cwd": site_directory.parent, "env": os.environ | {"PYTHONPATH": str(site_directory)}}
    script = "from dist_glue.distributed import ds_config; print(ds_config.CONFIG_DIRECTORY)"
    assert run_command(sys.executable, "-c", script, **options).startswith(str(site_directory))
    flags = format_flags(model=model, tasks="sample", max_steps=2, zero=3)
    run_command(site_directory / "bin/dist-glue", "train", *flags, **options)
    assert [row["status"] for row in read_csv(site_directory.parent / "runs/runs.csv")] == ["finished"]
