"""`add_classes`, against the head as it was."""

import copy

import pytest
import torch
from helpers import near
from torch.nn.utils.parametrizations import weight_norm

import manyheads as mh
from manyheads.heads import HEADS


def clusters(classes, rows=300):
    target = torch.arange(rows) % classes
    return 4 * torch.eye(8)[target] + torch.randn(rows, 8), target


def target_for(head, target):
    return torch.eye(head.num_classes)[target] if head.multilabel else target


def assert_unchanged(head, old, features):
    probs, classes = head.predict_proba(features), old.num_classes
    near(probs[:, :classes], old.predict_proba(features), 1e-6)
    assert not probs[:, classes:].any()
    predictions = head.predict(features)
    assert torch.equal(predictions[:, :classes] if head.multilabel else predictions, old.predict(features))


@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize("name", HEADS)
def test_no_prediction_changes(name, has_bias):
    head, features = HEADS[name](8, 4, has_bias and name != "cosine"), 10 * torch.randn(200, 8)
    old = copy.deepcopy(head)
    for count in (1, 0, 2):
        head.add_classes(count)
        assert_unchanged(head, old, features)
    (loaded := HEADS[name](8, 7, head.bias is not None)).load_state_dict(head.state_dict())
    assert_unchanged(loaded, old, features)


def test_one_vs_one_keeps_each_pair():
    head, features = mh.OneVsOneHead(8, 5), torch.randn(3, 8)
    before = dict(zip(head.score_names(range(5)), head(features).T, strict=True))
    head.add_classes(3)
    after = dict(zip(head.score_names(range(8)), head(features).T, strict=True))
    for pair, scores in before.items():
        near(after[pair], scores, 1e-6)


@pytest.mark.parametrize("method", mh.METHODS)
def test_a_calibration_is_kept_and_saved(method, tmp_path):
    head, (features, target) = mh.METHODS[method](8, 3), clusters(3)
    mh.fit(head, features, target := target_for(head, target), l2=0.1)
    mh.calibrate(head, features, target)
    mh.set_priors(head, [0.6, 0.3, 0.1])
    (mh.tune_thresholds if head.multilabel else mh.conformalize)(head, features, target)
    old = copy.deepcopy(head)
    head.add_classes(2)
    mh.Model(head, list("abcde")).save(tmp_path / "model")
    for one in (head, mh.load(tmp_path / "model").head):
        assert_unchanged(one, old, features)
        if not head.multilabel:
            assert torch.equal(one.predict_set(features), torch.nn.functional.pad(old.predict_set(features), (0, 2)))


@pytest.mark.parametrize("name", HEADS)
def test_the_new_classes_are_learnt(name):
    head, (features, target) = HEADS[name](8, 3), clusters(5)
    head.add_classes(2)
    optimizer = torch.optim.Adam(head.parameters(), 0.1)
    for _ in range(200):
        optimizer.zero_grad()
        head.loss(features, target_for(head, target)).backward()
        optimizer.step()
    assert (head.predict_proba(features).argmax(-1) == target)[target > 2].float().mean() > 0.95


def test_what_is_refused_leaves_the_head_as_it_was():
    stale = mh.SoftmaxHead(8, 3)
    stale.temperature = 2.0
    torch.nn.init.normal_(stale.weight)
    for head, count, message in [
        (mh.SoftmaxHead(8, 3), -1, "count is -1"),
        (mh.SoftmaxHead(8, 3), 1.5, "count is 1.5"),
        (mh.OneVsOneHead(8, 3), 2000, "the limit is"),
        (weight_norm(mh.SoftmaxHead(8, 3)), 1, "parametrized"),
        (stale, 1, "weights have changed"),
    ]:
        with pytest.raises(mh.InputError, match=message):
            head.add_classes(count)
        assert head.num_classes == 3


def test_a_model_whose_head_has_grown_asks_for_the_new_names(tmp_path):
    model = mh.Model(mh.SoftmaxHead(8, 3), list("abc"))
    model.head.add_classes(1)
    for call in (lambda: model.predict(torch.randn(2, 8)), lambda: model.save(tmp_path / "model")):
        with pytest.raises(mh.InputError, match="Build a new"):
            call()
