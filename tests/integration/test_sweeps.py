"""Grids of runs, the optimizer's settings, and repeating a run from its record."""

import json
import re
import shutil
from dataclasses import replace
from datetime import UTC, datetime

import pytest
import torch
from support.driver import run_case
from support.launching import EXACT, ROOT, launch
from support.markdown import find_code_blocks, run_shell
from support.outputs import assert_equal_weights, get_only_run, load_weights, read_csv, read_losses
from support.task_files import write_topic_file

from dist_glue import api, plan, report, train
from dist_glue.config.recipes import LearningRates
from dist_glue.errors import UserError
from dist_glue.methods.peft.lora import Lora
from dist_glue.methods.side.base import SideMethod
from dist_glue.methods.side.sherl import Sherl
from dist_glue.runs.records import RunRecord, list_run_directories


def test_documented_sweep_gives_four_complete_rows(tiny_model, synthetic_glue, tmp_path, monkeypatch):
    page = (ROOT / "docs/sweeps.md").read_text()
    (tmp_path / "ablation.yaml").write_text(find_code_blocks(page, "yaml")[0])
    train_command, report_command, latex_command = find_code_blocks(page, "sh")[0].splitlines()
    monkeypatch.chdir(tmp_path)
    small_job = f"--model {tiny_model} --data {synthetic_glue} --epochs 1 --max-eval-examples 8"
    train.main([*train_command.split()[2:], *small_job.split()])
    assert len(read_csv("runs/ablation/runs.csv")) == 4 * 2 * 2 * 3
    report.main(report_command.split()[2:])
    table = (tmp_path / "table.tex").read_text().partition(r"\bottomrule")[0]
    rows = [line.split(" & ") for line in table.splitlines() if line.startswith(("lora", "sherl"))]
    assert [row[0] for row in rows] == ["lora (options.rank=8)", *(f"sherl (options.width={n})" for n in (48, 96, 192))]
    assert all(re.match(r"-?\d+\.\d\$\\pm", cell) for row in rows for cell in row[4:7])
    if shutil.which("pdflatex"):
        assert "Output written" in run_shell(latex_command, tmp_path)


@pytest.mark.parametrize("cache_gb", [0, 1])
def test_variants_share_one_pass_and_equal_separate_runs(run_job, extracted_row_counts, tmp_path, cache_gb):
    job = {"method": "lst", "cache_gb": cache_gb, "seeds": 1, "seeds_together": 8}
    points = [(rate, taps, width) for rate in (0.01, 0.05) for taps in (0, 1) for width in (4, 8)]
    swept = run_job("swept", **job, lr="0.01,0.05", sweep={"set.taps": [0, 1], "set.width": [4, 8]})
    swept_row_count = sum(extracted_row_counts)
    for index in (2, 5):
        rate, taps, width = points[index]
        (single,) = run_job("single", **job, lr=rate, set={"taps": taps, "width": width})
        assert single.name == swept[index].name
        assert_equal_weights(single, swept[index])
    assert sum(extracted_row_counts) == 3 * swept_row_count
    assert len({tuple(read_losses(directory)) for directory in swept}) == 8


def test_stopped_sweep_resumes_and_a_new_value_runs_alone(run_job, capsys):
    job = {"method": "frozen,sherl", "cache_gb": 0, "lr": "0.01,0.02"}
    expected = run_job("uninterrupted", **job)
    assert len(expected) == 3 and run_job(**job, fault=["stop", 0, 2]) is None
    capsys.readouterr()
    resumed = run_job(**job | {"lr": "0.01,0.02,0.03"})
    output = capsys.readouterr().out
    assert (output.count("Already finished"), output.count("Resuming at step 2"), len(resumed)) == (1, 2, 4)
    assert "sherl (lr=0.03)" in output
    for actual, reference in zip(resumed[1:], expected[1:], strict=False):
        assert_equal_weights(actual, reference)


def test_diverged_run_does_not_end_the_sweep(run_job, tmp_path):
    with pytest.raises(UserError, match=r"1 of 2 runs diverged. First, in sherl \(lr=1e\+30\) rte"):
        run_job(lr="1e30,0.01", cache_gb=0)
    assert sorted(row["status"] for row in read_csv(tmp_path / "runs/runs.csv")) == ["finished", "running"]


def test_any_setting_can_be_swept(run_job, tiny_model, tiny_v11_model):
    sweep = {"model": [tiny_model, tiny_v11_model], "max_length": [24, 64], "max_train_examples": [8, 16]}
    records = [RunRecord.load(run) for run in run_job(model=None, method="bitfit", max_steps=1, sweep=sweep)]
    assert len({(each.model, each.settings["max_length"], each.train_examples) for each in records}) == 8
    assert all((each.truncated_examples > 0) == (each.settings["max_length"] == 24) for each in records)


def test_invalid_variant_is_rejected_before_any_run(run_job, tmp_path):
    for job, message in [
        ({"sweep": {"set.taps": [1, 99]}}, "blocks are 0 to 2"),
        ({"sweep": {"set.rank": [1, 2]}}, "unknown setting of sherl: 'rank'"),
        ({"method": "sherl,lora", "per_method": {"lora": {"set": "width=4"}}}, "unknown setting of lora: 'width'"),
        ({"method": "lora", "set": "target_modules=query"}, "unknown layer 'query'"),
    ]:
        with pytest.raises(UserError, match=message):
            run_job(**job)
    assert not (tmp_path / "runs").exists()


def test_plan_has_a_row_for_each_network(tiny_model, tmp_path, capsys):
    (tmp_path / "job.yaml").write_text("method: [sherl, frozen]\nsweep: {lr: [0.1, 0.2], set.width: [4, 8]}")
    plan.main(f"--config {tmp_path / 'job.yaml'} --model {tiny_model} --tasks sample --device-gb 8".split())
    names = [line.split()[0] for line in capsys.readouterr().out.splitlines()[2:5]]
    assert names == ["sherl(width=4)", "sherl(width=8)", "frozen"]


def test_spellings_of_one_network_are_one_run(run_job):
    lst_runs = run_job(method="lst", max_steps=1, sweep={"set.taps": ["0", "2,0", "0,0", "1,0", None]})
    assert [RunRecord.load(run).config["set"]["taps"] for run in lst_runs] == [[0, 2], [0, 1, 2]]
    assert RunRecord.load(lst_runs[0]).overrides["options"] == {"taps": "0,2"}
    patterns = [None, "v,q", "q,k,v,o,wi,wo", "all-linear"]
    assert len(run_job(method="lora", max_steps=1, sweep={"set.target_modules": patterns})) == 2


def test_run_with_unresolved_taps_keeps_its_id(run_job, monkeypatch, capsys):
    with monkeypatch.context() as patches:
        patches.setattr(SideMethod, "resolve_options", lambda method, _: replace(method, width=4))
        stored = run_job(method="lst", set="taps=2,0")
    assert run_job(method="lst", set="taps=2,0") == run_job(method="lst", set="taps=0") == stored
    assert capsys.readouterr().out.count("Already finished") == 2


def test_command_resumes_its_run_after_the_default_learning_rate_changes(run_job, monkeypatch, capsys):
    (expected,) = run_job("uninterrupted", dropout=0)
    run_job(dropout=0, fault=["stop", 0, 2])
    monkeypatch.setattr(Sherl, "learning_rates", LearningRates(0.02, 0.02, 0.02))
    (resumed,) = run_job(dropout=0)
    assert "Resuming at step 2" in capsys.readouterr().out and resumed.name == expected.name
    assert_equal_weights(resumed, expected)
    (explicit,), (fresh,) = run_job(dropout=0, lr=0.02), run_job("fresh", dropout=0)
    assert explicit.name == fresh.name != resumed.name


def test_explicit_values_are_not_taken_for_earlier_defaults(run_job):
    runs = [*run_job(method="unipt", set="form=unnormalized"), *run_job(method="unipt", lr=0.02)]
    (default,) = run_job(method="unipt")
    assert default not in runs and RunRecord.load(default).settings["options"]["form"] == "normalized"


def test_explicit_bias_is_not_taken_for_the_default(run_job):
    (biased,), (standard,) = run_job(method="lora", set="bias=all"), run_job(method="lora")
    (paper,) = run_job(method="lora", recipe="paper")
    assert ["head_bias" in load_weights(run) for run in (biased, standard, paper)] == [True, False, True]
    assert all(key.endswith((".A", ".B")) for key in load_weights(standard))


@pytest.mark.parametrize(
    ("job", "order_count"),
    [({}, 3), ({"cache_gb": 0}, 1), ({"cache_gb": 1e-5}, 1), ({"cache_gb": 0, "shuffle_by_seed": True}, 3)],
)
def test_seeds_have_their_own_order_where_features_are_cached(run_job, job, order_count):
    runs = run_job(seeds="0,1,2", **job)
    assert len({tuple(row["tokens"] for row in read_csv(run / "steps.csv")) for run in runs}) == order_count


def test_resumed_run_keeps_its_order(run_job):
    (expected,) = run_job("uninterrupted", seeds=1, cache_gb=0, dropout=0)
    run_job(seeds=1, cache_gb=0, dropout=0, fault=["stop", 0, 2])
    (resumed,) = run_job(seeds=1, dropout=0)
    assert read_losses(resumed) == pytest.approx(read_losses(expected), rel=1e-3)


@pytest.mark.parametrize("method", ["sherl", "full"])
def test_weight_decay_spares_biases_and_norms(run_job, method):
    job = {"method": method, "max_steps": 1, "warmup_steps": 0, "lr": 0.1}
    plain, half, whole = (load_weights(run) for run in run_job(**job, sweep={"weight_decay": [0, 5, 10]}))
    decayed_keys = {key for key in plain if not torch.equal(plain[key], whole[key])}
    assert decayed_keys and not any("norm" in key or "bias" in key or "table" in key for key in decayed_keys)
    for key in decayed_keys:  # a decay of 1 / lr leaves only Adam's step
        assert whole[key].abs().max() <= 0.1 + 1e-6
        torch.testing.assert_close(half[key], (plain[key] + whole[key]) / 2)


def test_optimizer_settings_match_across_ranks_and_stages(run_job, tiny_model, synthetic_glue, tmp_path):
    job = EXACT | {"method": "sherl,full", "lr": 0.003, "lr_scheduler": "cosine", "cache_gb": 0, "weight_decay": 30}
    job |= {"model": tiny_model, "data": synthetic_glue, "tasks": "rte", "batch_size": 8, "max_steps": 4}
    job |= {"max_eval_examples": 4, "max_grad_norm": 0.05}
    run_job("one", **job)
    layouts = ("zero1", "zero2_offload", "zero3")
    cases = [job | {"ds_config": name, "output": tmp_path / name} for name in layouts]
    launch(2, [cases[0] | {"method": "full", "fault": ["stop", 0, 2]}, *cases])
    for expected in list_run_directories(tmp_path / "one"):
        for actual in (tmp_path / name / expected.name for name in layouts):
            assert read_losses(actual) == pytest.approx(read_losses(expected), rel=1e-3)
            norms = ([tensor.norm() for tensor in load_weights(run).values()] for run in (actual, expected))
            torch.testing.assert_close(*(torch.stack(each).sum() for each in norms), rtol=1e-2, atol=0)


def test_clipping_changes_the_run(run_job):
    runs = run_job(sweep={"max_grad_norm": [None, 1, 0, 1e-9]}, lr=0.05)
    assert len(runs) == len({tuple(read_losses(run)) for run in runs}) == 3


@pytest.mark.parametrize("method", ["sherl", "lora"])
def test_record_repeats_its_run_after_the_defaults_change(run_job, tmp_path, monkeypatch, capsys, method):
    options = {"sherl": {"set": "taps=0", "cache_gb": 0, "seeds": "0,2"}, "lora": {"set": "bias=lora_only", "seeds": 2}}
    original = run_job(method=method, max_tokens=40, weight_decay=0.1, run_name="first", **options[method])[-1]
    for method_class in (Sherl, Lora):
        monkeypatch.setattr(
            method_class, "learning_rates", replace(method_class.learning_rates, new_labels=7, known_labels=7)
        )
    monkeypatch.setenv("DIST_GLUE_DATA", "elsewhere")
    train.main(arguments := ["--config", str(original / "run.json"), "--output", str(tmp_path / "again")])
    repeated = get_only_run(tmp_path / "again")
    assert repeated.name == original.name
    assert_equal_weights(repeated, original)
    record = json.loads((repeated / "run.json").read_text())
    assert record["command"] == " ".join(["dist-glue", "train", *arguments]) and record["run_name"] == "first"
    assert (record["config"]["max_tokens"], record["config"]["lr_scheduler"]) == (40, "linear")
    assert (datetime.now(UTC) - datetime.fromisoformat(record["finished_at"])).total_seconds() < 600
    assert "may differ" not in "".join(capsys.readouterr())


def test_record_of_a_file_repeats_and_reports_changed_rows(tiny_model, tmp_path, capsys):
    train_file = write_topic_file(tmp_path / "train.jsonl", 30)
    (run,) = api.train(model=tiny_model, train_file=train_file, max_steps=2, calibrate=False, output=tmp_path / "runs")
    (repeated,) = api.train(config=run.folder, output=tmp_path / "again")
    assert_equal_weights(repeated.folder, run.folder)
    write_topic_file(train_file, 31)
    api.train(config=run.folder, output=tmp_path / "changed")
    assert "has other data" in "".join(capsys.readouterr())


def test_record_never_imports_its_method(run_job, tmp_path):
    (directory,) = run_job(method="frozen")
    replace(RunRecord.load(directory), method="untrusted:Method").save(directory)
    with pytest.raises(UserError, match="imported only if you name it"):
        run_case({"config": directory / "run.json", "output": tmp_path / "again"})


def test_default_splits_give_the_selection_score(run_job, tmp_path, capsys):
    job = {"lr": "0.001,0.03,0.3", "max_eval_examples": 60}
    explicit = [RunRecord.load(run) for run in run_job("explicit", **job, splits="selection,dev,paper_test")]
    best = max(explicit, key=lambda record: record.metrics[0].value)
    assert best.metrics[0].split == "selection" and len({record.metrics[0].value for record in explicit}) > 1
    run_job("default", **job)
    report.main([str(tmp_path / "default"), "--select-best", "lr", "--no-html"])
    assert f"lr={best.settings['lr']} for RTE" in " ".join(capsys.readouterr().out.split())
