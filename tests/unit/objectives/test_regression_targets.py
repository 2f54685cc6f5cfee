import numpy as np
import pytest

from dist_glue.data.tasks import GLUE


def test_expected_value_of_target_distribution_equals_label():
    objective, labels = GLUE["stsb"].objective, np.array([0, 0.1, 2.5, 3.0, 4.93, 5])
    assert objective.decode_predictions(objective.compute_targets(labels)) == pytest.approx(labels, abs=1e-6)
