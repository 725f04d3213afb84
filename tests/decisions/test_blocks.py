import pytest
import torch
from helpers import near

import manyheads as mh


def calibrated(budget):
    torch.manual_seed(0)
    features = torch.randn(600, 8)
    scores = features[:, :5] + torch.randn(600, 5)
    classes, labels = mh.SoftmaxHead(8, 5, memory_budget=budget), mh.MultiLabelHead(8, 5, memory_budget=budget)
    mh.fit(classes, features, scores.argmax(1), l2=0.1)
    mh.fit(labels, features, scores > 1, l2=0.1)
    temperature = mh.calibrate(classes, features, scores.argmax(1))
    mh.conformalize(classes, features, scores.argmax(1), per_class=True)
    return temperature, mh.tune_thresholds(labels, features, scores > 1), classes.predict_set(features)


@pytest.mark.parametrize("budget", [2**11, 2**14])
def test_rows_that_are_scored_in_blocks_give_the_same_decisions(budget):
    (temperature, thresholds, sets), whole = calibrated(budget), calibrated(None)
    assert temperature == pytest.approx(whole[0], rel=1e-4)
    near(thresholds, whole[1], 1e-5)
    assert torch.equal(sets, whole[2])
