"""Runs a list of jobs like driver.py, with unpickling disabled, and writes this rank's state to a JSON file."""

import json
import os
import pickle
import sys
from pathlib import Path

import numpy as np
import psutil
import torch
import torch.distributed as dist

from dist_glue.distributed import zero
from dist_glue.distributed.context import initialize_distributed
from support.driver import run_case

engine_configs = []


def reject_pickle(*_, **__):
    raise AssertionError("a message was pickled")


def prepare_and_record_engine(*arguments, prepare_engine=zero.prepare_engine):
    engine = prepare_engine(*arguments)
    engine_configs.append(
        [engine.zero_optimization_stage(), bool(engine.zero_cpu_offload()), engine.zero_offload_param() is not None]
    )
    return engine


def main(output_directory, cases):
    pickle.loads = dist.distributed_c10d._object_to_tensor = dist.distributed_c10d._tensor_to_object = reject_pickle
    zero.prepare_engine = prepare_and_record_engine
    for case in cases:
        run_case(case)
    distributed = initialize_distributed(60)
    rank = distributed.rank
    store_path = getattr(distributed.store, "path", None)
    state = {
        "engines": engine_configs,
        "thread_count": torch.get_num_threads(),
        "device": str(distributed.device),
        "store_mode": store_path and Path(store_path).stat().st_mode & 0o777,
        "remote_ports": [
            connection.raddr.port for connection in psutil.Process().net_connections() if connection.raddr
        ],
        "master_port": int(os.environ.get("MASTER_PORT", 0)),
        "gathered": [array.tolist() for array in distributed.all_gather(np.arange(rank * 3))],
        "broadcast": distributed.broadcast({"weight": torch.full((2,), rank + 0.5)})["weight"].tolist(),
    }
    Path(output_directory, f"state{rank}.json").write_text(json.dumps(state))


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
