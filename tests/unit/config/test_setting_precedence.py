"""Which source of a setting takes precedence."""

from dist_glue.config.settings import Settings
from dist_glue.distributed.ds_config import CONFIG_DIRECTORY
from dist_glue.distributed.variants import resolve_variants


def test_flags_override_yaml_file_which_overrides_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("DIST_GLUE_DATA", "from/environment")
    config_path = tmp_path / "job.yaml"
    config_path.write_text(
        "method: [lora, sherl]\nlr: 1e-3\nmax-length: 64\ncheckpointing: true\nset:\n  rank: 4\n  taps: [1, 2]\n"
    )
    settings = Settings.from_values({"config": config_path, "lr": "0.5", "set": ["rank=8"]})
    assert (settings.method, settings.lr) == (("lora", "sherl"), 0.5)
    assert (settings.max_length, settings.checkpointing) == (64, True)
    assert (settings.options, settings.data) == ({"rank": "8", "taps": "1,2"}, "from/environment")


def test_zero_stage_flag_overrides_accelerate(monkeypatch):
    def resolve_stage(**flags):
        return resolve_variants(Settings.from_values(flags))[0].deepspeed_config["zero_optimization"]["stage"]

    assert resolve_variants(Settings())[0].deepspeed_config is None
    assert [resolve_stage(ds_config=path) for path in sorted(CONFIG_DIRECTORY.iterdir())] == [0, 1, 2, 2, 3, 3]
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_ZERO_STAGE", "2")
    assert [resolve_stage(), resolve_stage(zero=0)] == [2, 0]
