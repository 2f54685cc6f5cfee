"""A CPU rank's total and free memory, within a container or a Slurm job."""

import pytest
import torch

from dist_glue.runtime import device_memory
from dist_glue.runtime.device_memory import GIB, measure_device_memory

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("membership", "directory", "limit_filename", "usage_key"),
    [
        ("0::/", "", "memory.max", "anon"),
        ("0::/slurm/job_1/step_0", "slurm/job_1", "memory.max", "anon"),
        ("5:cpu:/\n4:memory:/docker/abc\n0::/", "memory", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_ranks_divide_cgroup_memory(tmp_path, monkeypatch, membership, directory, limit_filename, usage_key):
    monkeypatch.setattr(device_memory, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(device_memory, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    (tmp_path / "membership").write_text(f"{membership}\n")
    (tmp_path / directory).mkdir(parents=True, exist_ok=True)
    limit_path, statistics_path = tmp_path / directory / limit_filename, tmp_path / directory / "memory.stat"
    limit_path.write_text(f"{GIB}\n")
    statistics_path.write_text(f"file {GIB}\n{usage_key} 0\n")
    unused = measure_device_memory(CPU, None, host_rank_count=2)
    assert unused.total_bytes == GIB // 2
    assert measure_device_memory(CPU, 1000, host_rank_count=2).usable_bytes == 1000
    statistics_path.write_text(f"file 0\n{usage_key} {GIB // 2}\n")
    used = measure_device_memory(CPU, None, host_rank_count=2)
    assert unused.free_bytes - used.free_bytes == pytest.approx(GIB // 4, rel=0.05)
    limit_path.write_text("max\n")
    assert measure_device_memory(CPU, None).total_bytes > GIB
