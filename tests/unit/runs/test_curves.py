"""Reading learning curves from a run's CSV files."""

import pytest
from support.synthetic_runs import build_record, save_runs

from dist_glue.runs.curves import read_curves


def test_long_curves_are_downsampled(tmp_path):
    save_runs(tmp_path, record := build_record(), step_count=5000)
    with (tmp_path / record.run_id / "steps.csv").open("a") as stream:
        stream.write("5001,0,nan,0.1,1,9\n5002,0")
    curve = read_curves(tmp_path / record.run_id)["training loss"]
    assert len(curve) == 100
    assert (*curve[0], *curve[-1]) == pytest.approx((25.5, 2.55, 4975.5, 497.55))
