import shutil
import sys

from support.installation import assert_installed_package_trains, copy_sources, install_package, run_command


def test_sample_job_runs_from_installed_wheel(tiny_model, tmp_path):
    source_directory = copy_sources(tmp_path / "source")
    run_command(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source_directory)
    install_package(next(tmp_path.glob("*.whl")), tmp_path / "site")
    shutil.rmtree(source_directory)
    assert_installed_package_trains(tmp_path / "site", tiny_model)
