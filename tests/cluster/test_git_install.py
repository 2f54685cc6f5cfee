import shutil

from support.installation import assert_installed_package_trains, copy_sources, install_package, run_command


def test_sample_job_runs_from_git_install(tiny_model, tmp_path):
    repository = copy_sources(tmp_path / "source")
    for arguments in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
        run_command("git", *arguments.split(), cwd=repository)
    install_package(f"git+file://{repository}", tmp_path / "site")
    shutil.rmtree(repository)
    assert_installed_package_trains(tmp_path / "site", tiny_model)
