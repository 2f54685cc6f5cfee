"""Merging and validation of flags, YAML files and keywords."""

import pytest

from dist_glue.cli import Parser
from dist_glue.config.settings import Settings, add_training_flags
from dist_glue.errors import UserError


def parse_arguments(*arguments):
    parser = Parser("train", None)
    add_training_flags(parser)
    return Settings.from_values(vars(parser.parse_args(list(map(str, arguments)))))


def test_configuration_files_merge_in_order_and_flags_override_them(tmp_path):
    (tmp_path / "a.yaml").write_text("lr: 1e-3\nepochs: 2\nbatch-size: 4\nset: {width: 8, taps: [1, 2]}")
    (tmp_path / "b.yaml").write_text("epochs: 3\nbatch_size: 5\nset: {width: 16}")
    settings = parse_arguments("--config", tmp_path / "a.yaml", "--config", tmp_path / "b.yaml", "--batch-size", 6)
    assert (settings.lr, settings.epochs, settings.batch_size) == (1e-3, 3, 6)
    assert settings.options == {"width": "16", "taps": "1,2"}


def test_repeated_set_key_is_rejected():
    with pytest.raises(UserError, match="top_k twice"):
        parse_arguments("--set", "top_k=1", "--set", "top-k=2")


@pytest.mark.parametrize("contents", ["max-steps: 1\nmax_steps: 2", "set:\n  width: 1\n  width: 2"])
def test_repeated_yaml_key_is_rejected(tmp_path, contents):
    (tmp_path / "a.yaml").write_text(contents)
    with pytest.raises(UserError, match=r"a\.yaml.* twice"):
        parse_arguments("--config", tmp_path / "a.yaml")


def test_read_flags_and_keywords_yield_same_options():
    from_flags = parse_arguments(
        "--train-file", "a.csv", "--no-header", "--delimiter", "tab", "--encoding", "Windows-1252"
    )
    from_keywords = Settings.from_values(
        {"train_file": "a.csv", "no_header": True, "delimiter": "\t", "encoding": "cp1252"}
    )
    assert from_flags.read_options == from_keywords.read_options and from_flags.read_options.has_header is False


@pytest.mark.parametrize(("flag", "value"), [("--encoding", "zip"), ("--encoding", "none"), ("--delimiter", ";;")])
def test_invalid_read_flag_is_rejected(flag, value):
    with pytest.raises(UserError, match=flag):
        parse_arguments("--train-file", "a.csv", flag, value)
