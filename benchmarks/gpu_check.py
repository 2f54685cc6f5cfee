"""Runs the GPU tests, then every method beside the tuned peer. Needs no network, and installs nothing."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
GPU_PROBE = "import sys, torch; sys.exit(not torch.cuda.is_available())"
PYTEST_OPTIONS = ("-q", "--tb=short", "--disable-warnings", "-p", "no:cacheprovider")


def run_and_log(arguments: list[str], environment: dict[str, str], log_path: Path) -> int:
    """Run Python, and copy each line of its output to `log_path` as it appears."""
    options = {"cwd": ROOT, "env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([sys.executable, *arguments], **options) as process, log_path.open("w", buffering=1) as log:
        for line in process.stdout:
            print(line, end="", flush=True)
            log.write(line)
    return process.returncode


def main() -> None:
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    parser.add_argument("--output", type=Path, required=True, help="the directory for logs, figures and the profile")
    parser.add_argument("--wheels", type=Path, help="a directory of wheels to import from, if it exists")
    arguments = parser.parse_args()
    output_directory, start_time = arguments.output.resolve(), time.perf_counter()
    output_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="dist-glue-wheels-") as package_directory:
        for wheel in arguments.wheels.glob("*.whl") if arguments.wheels else ():
            # Wheels for another version of Python would shadow working packages.
            if wheel.stem.split("-")[-3] in ("py3", "py2.py3", f"cp3{sys.version_info.minor}"):
                zipfile.ZipFile(wheel).extractall(package_directory)
        python_path = os.pathsep.join(filter(None, [str(ROOT), package_directory, os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": python_path, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
        if subprocess.run([sys.executable, "-c", GPU_PROBE], env=environment).returncode:
            print("No GPU found: this is a dry run on a tiny model, and its figures don't apply to a GPU.")
        tests = ["-m", "pytest", *PYTEST_OPTIONS, "tests/gpu/test_gpu.py"]
        comparison = ["-m", "benchmarks.gpu_comparison", str(output_directory)]
        exit_codes = [
            run_and_log(tests, environment | {"DIST_GLUE_TEST_GPU": "1"}, output_directory / "tests.log"),
            run_and_log(comparison, environment, output_directory / "comparison.log"),
        ]
    outcome = "failed" if any(exit_codes) else "passed"
    print(f"gpu-check {outcome} in {time.perf_counter() - start_time:.0f} s. Results are in {output_directory}")
    sys.exit(any(exit_codes))


if __name__ == "__main__":
    main()
