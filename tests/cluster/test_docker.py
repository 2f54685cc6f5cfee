"""What can be checked of the container without a Docker engine."""

import os
import re
import shlex
import tomllib

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support.launching import ROOT
from support.services import require_program, run_command

DOCKERFILE = ROOT / "docker/Dockerfile"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def find_instructions(name):
    return re.findall(rf"^{name} (.*)", DOCKERFILE.read_text().replace("\\\n", ""), re.MULTILINE)


@pytest.fixture(scope="module")
def compose():
    command = [require_program("docker-compose", "docker-compose"), "-f", ROOT / "docker/compose.yaml", "config"]
    return yaml.safe_load(run_command(*command, env=os.environ | {"TRAIN_FLAGS": "--train-file 'my rows.csv'"}))


def test_dockerfile_passes_linter():
    assert (
        run_command(require_program("dockerfile-utils", "dockerfile-utils from npm"), "lint", DOCKERFILE).strip() == ""
    )


def test_build_context_equals_copied_files():
    copied = {source for arguments in find_instructions("COPY") for source in arguments.split()[:-1]}
    rules = (ROOT / ".dockerignore").read_text().splitlines()
    assert "*" in rules
    assert copied == {rule[1:] for rule in rules if rule.startswith("!")}
    assert all((ROOT / source).exists() for source in copied)
    assert {PROJECT["readme"], *PROJECT.get("license-files", [])} <= copied


def test_every_dependency_is_pinned_within_its_range():
    installs = [command for command in find_instructions("RUN") if "pip install" in command]
    assert installs
    assert all("-c constraints.txt" in command for command in installs)
    pins = re.findall(r"^([\w.-]+)==(\S+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    versions = {canonicalize_name(name): version for name, version in pins}
    for requirement in map(Requirement, PROJECT["dependencies"]):
        assert versions[canonicalize_name(requirement.name)] in requirement.specifier


def test_image_uses_project_python_and_compiles_nothing():
    version = (ROOT / ".python-version").read_text().strip()
    assert any(f"python:{version}-" in argument for argument in find_instructions("ARG"))
    assert all("--only-binary :all:" in command for command in find_instructions("RUN") if "pip install" in command)


def test_cuda_host_constraints_pin_lower_bounds():
    pins = dict(re.findall(r"^([\w.-]+)==(\S+)", (ROOT / "constraints-cuda-host.txt").read_text(), re.MULTILINE))
    for name in ("torch", "transformers", "accelerate"):
        assert any(entry.startswith(f"{name}>={pins[name].removesuffix('.0')},") for entry in PROJECT["dependencies"])


def test_container_user_is_not_root():
    assert find_instructions("USER")[-1] not in ("root", "0")


def test_only_tensorboard_is_published_and_on_loopback(compose):
    ports = {name: service["ports"] for name, service in compose["services"].items() if "ports" in service}
    assert list(ports) == ["tensorboard"]
    (port,) = ports["tensorboard"]
    assert (port["host_ip"] if isinstance(port, dict) else port.split(":")[0]) == "127.0.0.1"


@pytest.mark.parametrize("rank", [0, 1])
def test_launcher_starts_one_rank_on_each_node(compose, rank):
    command = compose["services"][f"node{rank}"]["command"]
    arguments = shlex.split(command) if isinstance(command, str) else command
    rank_command = shlex.split(run_command(ROOT / "launchers/local.sh", "--dry-run", *arguments))
    assert {f"RANK={rank}", "WORLD_SIZE=2", "MASTER_ADDR=node0"} <= set(rank_command)
    assert rank_command[-2:] == ["--train-file", "my rows.csv"]
