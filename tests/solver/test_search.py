import gc
import weakref

import numpy as np
import pytest
import torch
from helpers import blobs, near
from scipy import stats
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.preprocessing import SplineTransformer

import manyheads as mh
from manyheads._utils.folds import NEVER_HELD_OUT, RowLosses, default_folds, hold_out


def peer(features, target, l2):
    return LogisticRegression(C=1 / (l2 * len(target)), solver="newton-cholesky", tol=1e-10).fit(
        features.double(), target
    )


def test_cross_validation_equals_scikit_learns_and_ends_in_a_refit():
    features, target = blobs(120, 20, distance=0.5)
    result = mh.fit(mh.SoftmaxHead(20, 4), features, target, tol=1e-8)
    search = result.search
    assert search.folds == 5
    assert search.penalties[0] > result.l2 >= search.penalties[np.argmin(search.log_losses)] > search.penalties[-1]
    probs = np.zeros((120, 4))
    for block in search.held_out:
        others = ~torch.isin(torch.arange(120), block.rows)
        probs[block.rows] = peer(features[others], target[others], result.l2).predict_proba(
            features[block.rows].double()
        )
        near(block.scores.softmax(-1), probs[block.rows], 0.01)
    assert search.log_losses[search.penalties.index(result.l2)] == pytest.approx(log_loss(target, probs), rel=2e-3)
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


def test_a_column_that_is_nearly_always_zero_does_not_prolong_the_search():
    rng = np.random.default_rng(0)
    target = rng.integers(2, size=20_000)
    common = rng.normal(size=(20_000, 20)) + 0.3 * target[:, None]
    rare = (rng.random((20_000, 500)) < 0.004) * rng.random((20_000, 500)) ** 2
    search = mh.fit(mh.SoftmaxHead(520, 2), np.hstack([common, rare]).astype(np.float32), target).search
    assert min(search.penalties) > 0.9e-3 * search.penalties[np.argmin(search.log_losses)]


def rare_positives(rng):
    target = (np.arange(20_000) < 40).astype(int)
    return rng.normal(size=(20_000, 16)) + 4 * target[:, None] * np.eye(16)[0], target


def many_classes(rng):
    target = np.arange(1200) % 300
    return rng.normal(size=(300, 8))[target] + 0.4 * rng.normal(size=(1200, 8)), target


def extreme_cells(rng):
    target = np.arange(3000) % 3
    features = rng.normal(size=(3000, 8)) + rng.normal(size=(3, 8))[target]
    features[rng.integers(3000, size=4), rng.integers(8, size=4)] = 9999, 1e5, 1e7, 1e9
    return features, target


def lognormal_counts(rng):
    target = np.arange(600) % 3
    return np.exp(2.5 * rng.normal(size=(600, 30)) + 0.5 * rng.normal(size=(3, 30))[target]).round(), target


def one_small_column_knows(rng):
    target = np.arange(800) % 2
    return np.column_stack([100 * rng.normal(size=(800, 10)), 1e-3 * (2 * target + rng.normal(size=800))]), target


def one_small_difference_knows(rng):
    features, difference = rng.normal(size=(2000, 8)), rng.normal(size=2000)
    features[:, 1] = features[:, 0] + 1e-3 * difference
    return features, (3 * difference + features[:, 2] + rng.normal(size=2000) > 0).astype(int)


def large_common_factors(rng):
    target, features = np.arange(300) % 2, rng.normal(size=(300, 100))
    features[:, 0] += 3 * target
    return features + 300 * rng.normal(size=(300, 2)) @ rng.normal(size=(2, 100)), target


def few_rows_with_large_factors(rng):
    features, target = large_common_factors(rng)
    return features[:100, :20], target[:100]


SMALL_SCALES = [one_small_column_knows, one_small_difference_knows, large_common_factors, few_rows_with_large_factors]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("method", ["softmax", "ovr"])
@pytest.mark.parametrize("family", [rare_positives, many_classes, extreme_cells, lognormal_counts, *SMALL_SCALES])
def test_the_search_ends_near_the_best_of_a_wide_grid(family, method, seed):
    features, target = family(np.random.default_rng(seed))
    features, head = features.astype(np.float32), mh.METHODS[method](features.shape[1], target.max() + 1)
    lowest = -12 if family in SMALL_SCALES else -7
    grid = mh.fit(head, features, target, l2=np.logspace(lowest, 8, 2 * (8 - lowest) + 1)).search
    result = mh.fit(head, features, target)
    assert result.converged
    assert min(result.search.log_losses) <= 1.04 * min(grid.log_losses)


@pytest.mark.parametrize("budget", [None, 2**12])
def test_the_result_does_not_keep_the_features_alive(budget):
    features, target = blobs(6000, 8)
    features = features.numpy().copy()
    alive, head = weakref.ref(features), mh.SoftmaxHead(8, 4, memory_budget=budget)
    result = mh.fit(head, features, target, l2=[0.01])
    expected = head(torch.tensor(features))
    del features
    gc.collect()
    assert alive() is None
    for block in result.search.held_out:
        near(block.scores, expected[block.rows], 0.5)


@pytest.mark.parametrize("penalties", [{"l2": 0.01}, {"l2": "auto"}, {"l2": 0, "l1": 0.01}])
@pytest.mark.parametrize("shape", [(100, 8), (9000, 130), (100, 2000)])
def test_a_fit_frees_its_features_without_the_garbage_collector(shape, penalties):
    features, target = blobs(*shape)
    features = features.numpy().copy()
    alive, head = weakref.ref(features), mh.SoftmaxHead(shape[1], 4)
    mh.fit(head, features.copy(), target, **penalties)  # a first import holds on to the frames that caused it
    gc.disable()
    try:
        mh.fit(head, features, target, **penalties)
        del features
        assert alive() is None
    finally:
        gc.enable()


def test_groups_may_have_no_name():
    features, target = blobs(90)
    assert mh.fit(mh.SoftmaxHead(5, 4), features, target, groups=[None, *"abcdefgh"] * 10).converged


def test_one_positive_in_a_thousand_is_found():
    features, target = torch.randn(2, 50_000, 32), (torch.arange(50_000) < 50).long()
    features[:, :50, 0] += 5
    mh.fit(head := mh.SoftmaxHead(32, 2), features[0], target)
    assert head.predict(features[1, :50]).float().mean() > 0.6


def test_one_row_of_each_class_is_still_fitted():
    features, target = blobs(4, distance=5)
    head = mh.SoftmaxHead(5, 4)
    with pytest.warns(mh.DataWarning, match="nothing was held out"):
        assert mh.fit(head, features, target).search is None
    assert (head.predict(features) == target).all()


def test_folds_are_stratified_seeded_and_spare_a_class_of_one():
    strata = torch.tensor([0] * 50 + [1] * 10 + [2])
    folds = default_folds(strata, strata.bincount(), 0, None)
    assert folds[:50].bincount().tolist() == [10] * 5
    assert folds[50:60].bincount().tolist() == [2] * 5
    assert folds[60] == NEVER_HELD_OUT
    assert (folds == default_folds(strata, strata.bincount(), 0, None)).all()
    assert (folds != default_folds(strata, strata.bincount(), 1, None)).any()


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


@pytest.mark.parametrize("seed", range(5))
def test_the_choice_is_the_largest_penalty_within_noise_of_the_best(seed):
    (features, target), (held, truth) = blobs(200, 20, seed=seed, distance=0.4), blobs(150, 20, seed=9, distance=0.4)
    grid = np.logspace(1, -4, 11)
    losses = np.array([-peer(features, target, l2).predict_log_proba(held.double())[range(150), truth] for l2 in grid])
    excess = losses - losses[losses.mean(1).argmin()]
    expected = grid[excess.mean(1) <= stats.sem(excess, 1, ddof=0)].max()
    assert mh.fit(mh.SoftmaxHead(20, 4), features, target, l2=grid, validation=(held, truth)).l2 == expected


def test_copies_of_a_row_are_no_further_evidence():
    losses = 0.3 + torch.tensor([0.3, -0.2, 0.1, -0.1]).double().repeat_interleave(100)
    weight, groups = torch.ones_like(losses), torch.arange(400) // 100
    assert RowLosses(0.3 * weight, weight).are_better(RowLosses(losses, weight))
    assert not RowLosses(0.3 * weight, weight, groups).are_better(RowLosses(losses, weight, groups))


@pytest.mark.parametrize("name", ["l2", "l1"])
def test_the_search_stops_once_the_loss_has_risen(name):
    rng = np.random.default_rng(0)
    values = rng.lognormal(0, 0.7, (3000, 10))
    target = np.sin(2 * values[:, 0]) + np.log(values[:, 1]) + rng.logistic(size=3000) > 1
    splines = SplineTransformer(n_knots=10).fit_transform(values).astype(np.float32)
    search = mh.fit(mh.SoftmaxHead(splines.shape[1], 2), splines, target, **{name: "auto"}).search
    assert min(search.penalties) >= 0.9e-2 * search.penalties[np.argmin(search.log_losses)]


def test_validation_rows_are_scored_under_a_single_penalty():
    rows, (held, truth) = blobs(), blobs(seed=1)
    result = mh.fit(head := mh.SoftmaxHead(5, 4), *rows, l2=0.1, validation=(held, truth))
    near(result.search.log_losses[0], head.loss(held, truth), 5e-3)


@pytest.mark.parametrize("name", ["l2", "l1"])
@pytest.mark.parametrize("seed", range(3))
def test_separable_wide_rows_do_not_lead_the_search_on_for_ever(name, seed):
    target = torch.arange(60) % 3
    features = torch.randn(60, 2000) + 0.15 * torch.randn(3, 2000)[target]
    result = mh.fit(mh.SoftmaxHead(2000, 3), features, target, seed=seed, **{name: "auto"})
    assert (result.converged, min(result.search.penalties) > 1e-10) == (True, True)
