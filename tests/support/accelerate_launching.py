"""Writes Accelerate's and DeepSpeed's configuration files, and runs `accelerate launch`."""

import json
import os
import subprocess

import yaml

from support.launching import ACCELERATE, TESTS_DIRECTORY, find_free_port

ACCELERATE_DRIVER = TESTS_DIRECTORY / "support" / "accelerate_driver.py"
# What `accelerate config` writes if DeepSpeed is chosen and every other question gets its default.
DEFAULT_CONFIG = {
    "compute_environment": "LOCAL_MACHINE",
    "debug": False,
    "deepspeed_config": {
        "gradient_accumulation_steps": 1,
        "offload_optimizer_device": "none",
        "offload_param_device": "none",
        "zero3_init_flag": False,
        "zero_stage": 2,
    },
    "distributed_type": "DEEPSPEED",
    "downcast_bf16": "no",
    "enable_cpu_affinity": False,
    "machine_rank": 0,
    "main_training_function": "main",
    "mixed_precision": "no",
    "num_machines": 1,
    "num_processes": 2,
    "rdzv_backend": "static",
    "same_network": True,
    "tpu_env": [],
    "tpu_use_cluster": False,
    "tpu_use_sudo": False,
    "use_cpu": False,
}
AUTO_DS_CONFIG = {
    "fp16": {"enabled": "auto", "loss_scale": 0},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto", "eps": 1e-8, "weight_decay": "auto"}},
    "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_max_lr": "auto", "total_num_steps": "auto"}},
    "zero_optimization": {"stage": 2, "allgather_bucket_size": "auto", "offload_optimizer": {"device": "auto"}},
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
}


def write_accelerate_config(directory, deepspeed_options=None, **options):
    config = DEFAULT_CONFIG | options
    config["deepspeed_config"] = config["deepspeed_config"] | (deepspeed_options or {})
    (path := directory / "accelerate.yaml").write_text(yaml.safe_dump(config))
    return str(path)


def write_ds_config(directory, config):
    (path := directory / "ds.json").write_text(json.dumps(config))
    return path


def create_case(model, output_directory):
    sizes = {"max_train_examples": 20, "max_eval_examples": 4, "batch_size": 10, "max_steps": 4}
    return sizes | {"tasks": "sample", "model": model, "output": output_directory, "cache_gb": 0}


def run_accelerate(*arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if name not in ("OMP_NUM_THREADS", "LOCAL_RANK")}
    command = [*ACCELERATE, "--main_process_port", find_free_port(), *arguments]
    return subprocess.run(list(map(str, command)), env=environment | variables, capture_output=True, text=True)


def run_accelerate_driver(directory, arguments, cases):
    result = run_accelerate(*arguments, ACCELERATE_DRIVER, directory, json.dumps(cases, default=str))
    assert result.returncode == 0, result.stderr
    return [json.loads(path.read_text()) for path in sorted(directory.glob("state*.json"))]
