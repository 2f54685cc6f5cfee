"""`plan`'s estimates, compared with measured allocations."""

import pytest
from support.plan_accuracy import estimate_and_measure

from dist_glue import plan
from dist_glue.models.loading import PretrainedWeights


def test_sherl_plan_matches_tensor_peak_and_cache_size(tmp_path):
    estimate, peak, record = estimate_and_measure("sherl", tmp_path)
    assert estimate.peak_bytes == pytest.approx(peak, rel=0.15)
    assert estimate.trainable_params == record.trainable_params
    cache_bytes = sum(path.stat().st_size for path in tmp_path.glob("cache/*.taps"))
    assert estimate.cache_bytes == pytest.approx(cache_bytes, rel=0.1)


def test_plan_for_t5_11b_needs_no_weights_and_no_data(tiny_model, tmp_path, capsys):
    pretrained = PretrainedWeights(tiny_model)
    pretrained.config.update(
        {"d_model": 1024, "d_kv": 128, "num_heads": 128, "d_ff": 65536, "num_layers": 24, "num_decoder_layers": 24}
    )
    pretrained.config.save_pretrained(tmp_path)
    pretrained.tokenizer.save_pretrained(tmp_path)

    def run_plan(*flags):
        plan.main(["--model", str(tmp_path), "--device-gb", "24", "--device-type", "gpu", *flags])
        title, header, *lines = capsys.readouterr().out.splitlines()
        assert "11,307,321,344 parameters" in title
        return [dict(zip(header.split(), line.split(), strict=True)) for line in lines[:2]]

    sherl, full = run_plan("--method", "sherl,full")
    sharded_rows = run_plan("--method", "sherl,full", "--devices", "64")
    assert sherl["trainable"] == "4,700,548"
    assert float(full["static"]) == pytest.approx(16 * 11.3073e9 / 2**30, rel=1e-3)
    columns = ("stage", "tokens", "recompute", "stream", "fits")
    assert [sherl[column] for column in columns] == ["0", "5,295", "no", "yes", "yes"]
    assert [full[column] for column in columns] == ["0", "128", "yes", "no", "no"]
    assert [(row["stage"], row["stream"], row["fits"]) for row in sharded_rows] == [("3", "no", "yes")] * 2
