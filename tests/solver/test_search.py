import numpy as np
import pytest
import torch
from helpers import blobs, near
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import manyheads as mh
from manyheads.folds import NEVER_HELD_OUT, assign_folds, hold_out


def peer(features, target, l2):
    return LogisticRegression(C=1 / (l2 * len(target)), solver="newton-cholesky", tol=1e-10).fit(
        features.double(), target
    )


def test_cross_validation_equals_scikit_learns_and_ends_in_a_refit():
    features, target = blobs(120, 20, distance=0.5)
    result = mh.fit(mh.SoftmaxHead(20, 4), features, target)
    search = result.search
    assert search.folds == 5
    assert search.penalties[0] > result.l2 == search.penalties[np.argmin(search.log_losses)] > search.penalties[-1]
    probs = np.zeros((120, 4))
    for block in search.held_out:
        others = ~torch.isin(torch.arange(120), block.rows)
        probs[block.rows] = peer(features[others], target[others], result.l2).predict_proba(
            features[block.rows].double()
        )
        near(block.scores.softmax(-1), probs[block.rows], 0.01)
    assert min(search.log_losses) == pytest.approx(log_loss(target, probs), rel=2e-3)
    near(result.weight, peer(features, target, result.l2).coef_, 2e-3)


def test_given_validation_rows_choose_but_are_never_fitted():
    (features, target), validation = blobs(100, 20, distance=0.5), blobs(300, 20, seed=1, distance=0.5)
    result = mh.fit(mh.SoftmaxHead(20, 4), features, target, l2=[1e-6, 0.05, 100], validation=validation)
    alone = peer(features, target, 0.05)
    assert (result.l2, result.search.folds) == (0.05, 0)
    near(result.weight, alone.coef_, 2e-3)
    assert min(result.search.log_losses) == pytest.approx(
        log_loss(validation[1], alone.predict_proba(validation[0].double())), rel=2e-3
    )


def test_many_rows_hold_out_one_part():
    search = mh.fit(mh.OneVsRestHead(400, 4), *blobs(6000, 400)).search
    assert (search.folds, sum(len(block.rows) for block in search.held_out)) == (1, 1200)


@pytest.mark.parametrize("scales", [[1e-4] * 5, [1e4] * 5, [1e-3, 1e-3, 1e3, 1e3, 1e3]])
def test_the_search_follows_the_scale_of_the_features(scales):
    features, target = blobs(1000)
    unscaled, scaled = (
        mh.fit(mh.SoftmaxHead(5, 4), x, target).search for x in (features, features * torch.tensor(scales))
    )
    assert min(scaled.log_losses) == pytest.approx(min(unscaled.log_losses), rel=0.03)


def test_one_row_of_each_class_is_still_fitted():
    features, target = blobs(4, distance=5)
    head = mh.SoftmaxHead(5, 4)
    with pytest.warns(mh.DataWarning, match="nothing was held out"):
        assert mh.fit(head, features, target).search is None
    assert (head.predict(features) == target).all()


def test_folds_are_stratified_seeded_and_spare_a_class_of_one():
    strata = torch.tensor([0] * 50 + [1] * 10 + [2])
    folds = assign_folds(strata, 5, seed=0)
    assert folds[:50].bincount().tolist() == [10] * 5
    assert folds[50:60].bincount().tolist() == [2] * 5
    assert folds[60] == NEVER_HELD_OUT
    assert (folds == assign_folds(strata, 5, seed=0)).all()
    assert (folds != assign_folds(strata, 5, seed=1)).any()


@pytest.mark.parametrize("seed", range(10))
def test_held_out_rows_keep_groups_whole_and_every_class_in_training(seed):
    torch.manual_seed(seed)
    strata, groups = (torch.rand(300) ** 4 * 30).long(), torch.randint(80, (300,))
    assert set(strata[~hold_out(strata, 0.5, seed)].tolist()) == set(strata.tolist())
    held = hold_out(strata, 0.2, seed, groups)
    assert 0.08 < held.float().mean() < 0.32
    assert not set(groups[held].tolist()) & set(groups[~held].tolist())


def test_the_held_out_loss_is_weighted_as_the_fit_is():
    head, rows, validation = mh.MultiLabelHead(5, 4), blobs(multilabel=True), blobs(multilabel=True, seed=1)
    search = mh.fit(head, *rows, l2=[0.01], validation=validation, pos_weight=[1, 9, 3, 1]).search
    near(search.log_losses[0], head.loss(*validation, pos_weight=[1, 9, 3, 1]), 2e-3)
