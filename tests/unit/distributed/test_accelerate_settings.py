"""Each setting of Accelerate and of a DeepSpeed file is applied, or rejected by name."""

import subprocess
import sys

import psutil
import pytest
from support.accelerate_launching import AUTO_DS_CONFIG, write_accelerate_config, write_ds_config
from support.launching import TRAIN

from dist_glue import train
from dist_glue.config.settings import Settings
from dist_glue.distributed import accelerate_settings, launch
from dist_glue.distributed.accelerate_settings import read_accelerate_settings
from dist_glue.distributed.ds_config import get_offloaded
from dist_glue.distributed.variants import resolve_variants
from dist_glue.errors import UserError


@pytest.fixture
def set_launcher(monkeypatch, tmp_path):
    """Make this process appear to run under `accelerate launch`, with these flags and config file."""
    launch.detect_rank_info()  # cached, so that num_processes is not compared with this process's world size

    def set_arguments(arguments="", deepspeed_options=None, **options):
        launch_arguments = [
            "--config_file",
            write_accelerate_config(tmp_path, deepspeed_options, **options),
            *arguments.split(),
        ]
        launcher = psutil.Process(), [*launch_arguments, *TRAIN[1:], "--num_processes", "9"]
        monkeypatch.setattr(accelerate_settings, "find_accelerate_launcher", lambda: launcher)

    return set_arguments


def test_default_config_selects_its_stage_and_changes_nothing_else(set_launcher):
    set_launcher(deepspeed_options={"gradient_clipping": 1.0})
    config = {"zero_optimization": {"stage": 2, "allgather_bucket_size": 20_000_000}}
    assert train._resolve_launch_settings(Settings()) == [Settings(deepspeed_config=config)]
    assert accelerate_settings.read_launch_options()["num_processes"] == 2  # not the script's argument


@pytest.mark.parametrize(
    ("arguments", "deepspeed_options", "options", "expected_names"),
    [
        ("", {"gradient_accumulation_steps": 4}, {}, "accumulation_steps=4"),
        ("--gradient-accumulation-steps=2", {}, {}, "gradient_accumulation_steps=2"),
        ("", {"zero_stage": 3, "offload_optimizer_device": "nvme"}, {}, "offload_optimizer_device=nvme"),
        ("--zero_stage 3 --offload_param_device nvme", {}, {}, "offload_param_device=nvme"),
        ("--offload_param_device cpu", {}, {}, "offload_param_device"),
        ("--zero_stage 0 --offload_optimizer_device cpu", {}, {}, "offload_optimizer_device"),
        ("--zero_stage 5", {}, {}, "stage"),
        ("--deepspeed_config_file zero3", {}, {}, "zero_stage"),
        ("--mixed_precision fp16", {}, {}, "mixed_precision=fp16"),
        ("", {}, {"mixed_precision": "fp8"}, "mixed_precision=fp8"),
        ("--dynamo_backend inductor", {}, {}, "dynamo_backend=inductor"),
        ("", {}, {"dynamo_config": {"dynamo_backend": "INDUCTOR"}}, "dynamo_backend=inductor"),
        ("--use_fsdp", {}, {}, "use_fsdp"),
        ("--use_megatron_lm", {}, {}, "use_megatron_lm"),
        ("", {"deepspeed_moe_layer_cls_names": "Block"}, {}, "deepspeed_moe_layer_cls_names"),
        ("", {"train_batch_size": 8}, {}, "train_batch_size"),
    ],
)
def test_unsupported_option_is_rejected_by_name(set_launcher, arguments, deepspeed_options, options, expected_names):
    set_launcher(arguments, deepspeed_options, **options)
    with pytest.raises(UserError) as error:
        resolve_variants(Settings())
    assert all(name in str(error.value) for name in expected_names.split()) and "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("variable", "value", "expected_name"),
    [
        ("ACCELERATE_USE_FSDP", "true", "use_fsdp"),
        ("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "4", "gradient_accumulation_steps=4"),
        ("ACCELERATE_GRADIENT_CLIPPING", "high", "gradient_clipping"),
        ("ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE", "nvme", "offload_param_device=nvme"),
        ("ACCELERATE_DYNAMO_BACKEND", "INDUCTOR", "dynamo_backend"),
    ],
)
def test_unsupported_variable_is_rejected_without_launcher(monkeypatch, variable, value, expected_name):
    monkeypatch.setenv(variable, value)
    with pytest.raises(UserError, match=expected_name):
        read_accelerate_settings()


@pytest.mark.parametrize(
    ("stage", "optimizer_device", "parameter_device", "expected"),
    [
        (1, "cpu", "none", ("optimizer",)),
        (3, "cpu", "none", ("optimizer",)),
        (3, "none", "cpu", ("parameters",)),
        (3, "cpu", "cpu", ("optimizer", "parameters")),
        (0, "none", "none", ()),
    ],
)
def test_only_requested_parts_are_offloaded(set_launcher, stage, optimizer_device, parameter_device, expected):
    devices = {"offload_optimizer_device": optimizer_device, "offload_param_device": parameter_device}
    set_launcher(deepspeed_options={"zero_stage": stage, **devices})
    config = resolve_variants(Settings())[0].deepspeed_config
    assert (config["zero_optimization"]["stage"], get_offloaded(config)) == (stage, expected)


def test_auto_values_in_deepspeed_file_come_from_accelerate(set_launcher, tmp_path):
    path = write_ds_config(tmp_path, {"zero_optimization": {"stage": "auto", "offload_param": {"device": "auto"}}})
    set_launcher(f"--deepspeed_config_file {path} --zero_stage 3 --offload_param_device cpu")
    config = resolve_variants(Settings())[0].deepspeed_config
    assert (config["zero_optimization"]["stage"], get_offloaded(config)) == (3, ("parameters",))


def test_bf16_is_applied_unless_precision_contradicts_it(set_launcher):
    set_launcher(mixed_precision="bf16")
    assert train._resolve_launch_settings(Settings())[0].precision == "bf16"
    with pytest.raises(UserError, match="mixed_precision is bf16, but --precision is fp32"):
        train._resolve_launch_settings(Settings(precision="fp32"))


@pytest.mark.parametrize(
    ("section", "expected_name"),
    [
        ({"optimizer": {"type": "Lamb", "params": {"lr": "auto"}}}, "Lamb"),
        ({"optimizer": {"type": "AdamW", "params": {"lr": 0.1}}}, "lr in .* is 0.1, but --lr is 0.2"),
        ({"optimizer": {"type": "AdamW", "params": {"lr": "auto", "eps": 0.01}}}, "eps is 0.01"),
        ({"optimizer": {"type": "AdamW", "params": {"lr": "auto", "weight_decay": -1}}}, "valid --weight-decay"),
        ({"scheduler": {"type": "OneCycle", "params": {"warmup_max_lr": "auto"}}}, "OneCycle"),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, "offload_param device to nvme"),
        ({"tensor_parallel": {"autotp_size": 2}}, "tensor_parallel"),
    ],
)
def test_deepspeed_file_that_differs_from_recipe_is_rejected(tmp_path, section, expected_name):
    with pytest.raises(UserError, match=expected_name):
        resolve_variants(Settings(lr=0.2, ds_config=write_ds_config(tmp_path, AUTO_DS_CONFIG | section)))


@pytest.mark.parametrize(
    ("scheduler_type", "expected"), [("WarmupLR", "constant_with_warmup"), ("WarmupCosineLR", "cosine")]
)
def test_deepspeed_file_sets_optimizer_and_scheduler(tmp_path, scheduler_type, expected):
    sections = {
        "gradient_clipping": 0.5,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.1, "weight_decay": 0.01}},
        "scheduler": {"type": scheduler_type, "params": {"warmup_max_lr": "auto", "warmup_num_steps": 7}},
    }
    (settings,) = train._resolve_launch_settings(
        Settings(ds_config=write_ds_config(tmp_path, AUTO_DS_CONFIG | sections))
    )
    assert settings.get_overrides() == {
        "lr": 0.1,
        "weight_decay": 0.01,
        "max_grad_norm": 0.5,
        "warmup_steps": 7,
        "lr_scheduler": expected,
    }


@pytest.mark.parametrize("max_norm", [0, 0.01])
def test_gradient_clipping_is_applied_unless_the_flag_contradicts_it(set_launcher, max_norm):
    set_launcher(f"--gradient_clipping {max_norm}")
    assert train._resolve_launch_settings(Settings())[0].max_grad_norm == max_norm
    with pytest.raises(UserError, match=r"gradient_clipping is .*, but --max-grad-norm is 2"):
        train._resolve_launch_settings(Settings(max_grad_norm=2.0))


def test_flag_errors_do_not_import_torch():
    script = "import sys; sys.modules['torch'] = None; from dist_glue import train; train.main(sys.argv[1:])"
    result = subprocess.run([sys.executable, "-c", script, "--ds-config", "zero3", "--zero", "2"], capture_output=True)
    assert (result.returncode, b"is for stage 3" in result.stderr) == (2, True), result.stderr
