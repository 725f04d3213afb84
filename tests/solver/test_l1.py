import dataclasses

import numpy as np
import pytest
import torch
from helpers import blobs, near
from reference import Problem, awkward_problem, outlier_problem
from scipy import sparse
from sklearn.linear_model import LogisticRegression

import manyheads as mh

METHODS = list(mh.METHODS)


def fitted(problem, features=None, device="cpu", **options):
    given, head = problem.features if features is None else features, problem.head().to(device)
    result = mh.fit(head, given, problem.target, l2=problem.l2, l1=problem.l1, sample_weight=problem.weight, **options)
    assert result.converged
    assert result.objective == pytest.approx(problem.value(result.weight.cpu(), result.bias.cpu()), rel=1e-4)
    return result


def few_that_matter(method, rows=400, width=30, **penalties):
    features, target = blobs(rows, 4, multilabel=method == "multilabel")
    noise = torch.randn(rows, width - 4, generator=torch.Generator().manual_seed(5)).relu()
    return Problem(
        method, torch.cat([features, noise], 1).numpy(), target.numpy(), 4, weight=np.ones(rows), **penalties
    )


@pytest.mark.filterwarnings("ignore::manyheads.DataWarning")
@pytest.mark.parametrize(("draw", "seed"), [(awkward_problem, seed) for seed in range(24)] + [(outlier_problem, 5)])
def test_converged_is_true_to_its_word(draw, seed, device):
    problem = draw(seed)
    problem = dataclasses.replace(problem, l2=problem.l2 * (seed % 3 == 0), l1=10.0 ** (-1 - seed % 5 * 0.6))
    assert fitted(problem, device=device).objective <= problem.l1_optimum() * (1 + 1e-4)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("form", ["dense", "sparse", "no room"])
@pytest.mark.parametrize("l2", [0, 0.01])
def test_weights_that_are_out_are_exactly_zero(method, form, l2):
    problem = few_that_matter(method, l2=l2, l1=0.06)
    features = sparse.csr_array(problem.features) if form == "sparse" else None
    result = fitted(problem, features, memory_budget=20_000 if form == "no room" else None)
    assert result.objective == pytest.approx(problem.l1_optimum(), rel=1e-4)
    assert result.weight[:, :4].any()
    assert not result.weight[:, 4:].any()


@pytest.mark.parametrize("classes", [2, 3])
def test_the_penalties_are_scikit_learns(classes):
    features, target = blobs(200, 12, classes, distance=0.5)
    peer = LogisticRegression(C=0.1, l1_ratio=0.7, solver="saga", tol=1e-10, max_iter=10_000)
    peer.fit(features.double(), target)
    head, strength = mh.SoftmaxHead(12, classes, dtype=torch.float64), 1 / (0.1 * 200)
    mh.fit(head, features, target, l1=0.7 * strength, l2=0.3 * strength * (2 if classes == 2 else 1), tol=1e-12)
    weight, bias = (part.diff(dim=0) if classes == 2 else part for part in (head.weight, head.bias))
    near(weight, peer.coef_, 1e-5)
    near(bias, peer.intercept_, 1e-5)
    assert ((weight == 0).numpy() == (peer.coef_ == 0)).all()


@pytest.mark.parametrize("method", METHODS)
def test_a_path_keeps_more_columns_as_the_penalty_falls(method):
    problem, penalties = few_that_matter(method, l2=0), [10, 0.06, 1e-3]
    path = mh.fit_path(problem.head(), problem.features, problem.target, l1=penalties)
    kept = [int(result.weight.any(0).sum()) for result in path]
    assert kept[0] == 0 < kept[1] <= 4 < kept[2]
    for l1, result in zip(penalties, path, strict=True):
        assert (result.l1, result.l2) == (l1, 0)
        assert result.objective == pytest.approx(dataclasses.replace(problem, l1=l1).l1_optimum(), rel=1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_auto_drops_most_of_the_noise_and_beats_l2(method):
    problem = few_that_matter(method, rows=300, width=200, l2=0)
    lasso, ridge = (mh.fit(problem.head(), problem.features, problem.target, l1=l1) for l1 in ("auto", 0))
    assert (lasso.converged, lasso.l2, lasso.l1 in lasso.search.penalties) == (True, 0, True)
    assert (lasso.weight[:, 4:] != 0).float().mean() < 0.15
    assert min(lasso.search.log_losses) < min(ridge.search.log_losses)


def test_auto_reaches_a_column_of_small_scale():
    rng, target = np.random.default_rng(0), np.arange(800) % 2
    features = np.column_stack([100 * rng.normal(size=(800, 10)), 1e-3 * (2 * target + rng.normal(size=800))])
    assert min(mh.fit(mh.SoftmaxHead(11, 2), features, target, l1="auto").search.log_losses) < 0.42


def test_stopping_short_is_loud():
    with pytest.warns(mh.ConvergenceWarning, match="l1=0.001 did not converge: out of iterations"):
        mh.fit(mh.SoftmaxHead(5, 4), *blobs(), l2=0, l1=1e-3, max_iterations=2)


@pytest.mark.parametrize("rows", [600, 20_000])
def test_a_warm_start_leaves_no_weight_on_a_constant_column(rows):
    features, target = blobs(rows, 30, 2)
    features[:, :2] = torch.tensor([0.0, 7.0])
    result = mh.fit(mh.SoftmaxHead(30, 2), features, target, l1=1e-3, l2=0, warm_start=True)
    assert (result.converged, bool(result.weight[:, :2].any())) == (True, False)


@pytest.mark.parametrize("classes", [2, 3])
def test_a_single_class_needs_no_weights(classes):
    with pytest.warns(mh.DataWarning, match="without rows"):
        assert mh.fit(mh.SoftmaxHead(5, classes), blobs()[0], torch.zeros(200).long(), l1=0.01, l2=0).converged
