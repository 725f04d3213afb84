import dataclasses

import numpy as np
import pytest
import torch
from helpers import Watch, blobs, near
from reference import Problem, awkward_problem
from scipy import sparse
from sklearn.linear_model import LogisticRegression

import manyheads as mh
from manyheads.data.mnist import mnist
from manyheads.solver import objective

METHODS = list(mh.METHODS)


@pytest.fixture
def as_if_large(monkeypatch):
    """Small problems get float64 and a wide margin for free. This makes them take the route of large ones."""
    monkeypatch.setattr(objective, "_SMALL_PROBLEM", 0)


def plain_problem(method, rows=300, width=6, l2=1e-3):
    features, target = blobs(rows, width, multilabel=method == "multilabel")
    return Problem(method, features.numpy(), target.numpy(), 4, l2, np.ones(rows))


def assert_solved(problem, features=None, device="cpu", **options):
    head = problem.head().to(device)
    given = problem.features if features is None else features
    result = mh.fit(head, given, problem.target, l2=problem.l2, sample_weight=problem.weight, **options)
    value = problem.value(result.weight.cpu(), result.bias.cpu())
    assert result.converged
    assert value <= problem.optimum() * (1 + 1e-4)
    assert result.objective == pytest.approx(value, rel=1e-4)
    near(head.weight, result.weight, 0)
    return result


@pytest.mark.filterwarnings("ignore::manyheads.DataWarning")
@pytest.mark.parametrize("seed", [*range(120), 746])
def test_converged_is_true_to_its_word(seed, as_if_large, device):
    assert_solved(awkward_problem(seed), device=device)


@pytest.mark.filterwarnings("ignore::manyheads.DataWarning")
@pytest.mark.parametrize("seed", [*range(120, 150), 198, 222, 274, 322, 344, 701])
def test_small_awkward_problems(seed):
    assert_solved(awkward_problem(seed))


@pytest.mark.filterwarnings("ignore::manyheads.DataWarning")
@pytest.mark.parametrize("seed", [6, 69, 88, 121, 132])
def test_larger_problems_that_hide_a_flat_direction(seed, as_if_large):
    assert_solved(awkward_problem(seed, size=4))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("rows", [300, 12])
def test_shifted_scaled_constant_and_repeated_columns(method, rows, as_if_large):
    problem = plain_problem(method, rows, width=20)
    problem.features[:, 0] += 1e4
    problem.features[:, 1] *= 1e4
    problem.features[:, 2] = 5
    problem.features[:, 3] = problem.features[:, 4]
    assert_solved(problem)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("form", ["scipy", "coo", "float16 map", "no room", "huge"])
def test_every_form_of_features(method, form, as_if_large, tmp_path):
    problem = plain_problem(method, width=30)
    problem.features = (problem.features * (np.abs(problem.features) > 1)).astype(np.float16).astype(np.float32)
    features = problem.features
    if form == "scipy":
        features = sparse.csc_matrix(features)
    elif form == "coo":
        features = torch.from_numpy(features).to_sparse()
    elif form == "float16 map":
        np.save(tmp_path / "x.npy", features.astype(np.float16))
        features = np.load(tmp_path / "x.npy", mmap_mode="r")
    elif form == "huge":
        features[:, 0] *= 1e25
    assert_solved(problem, features, memory_budget=30_000 if form == "no room" else None)


@pytest.mark.parametrize("method", METHODS)
def test_nothing_as_large_as_the_features_or_the_scores_is_made(method):
    features, target = blobs(60_000, 16, 12, multilabel=method == "multilabel")
    head, features = mh.METHODS[method](16, 12), features.half()
    with Watch() as watch:
        assert mh.fit(head, features, target, l2=1e-3, memory_budget=2**22).converged
    assert watch.largest <= 3 * len(features)


def test_a_pass_of_one_vs_one_costs_as_much_as_its_rows_pairs():
    features, target = blobs(4000, 8, 40)
    head = mh.OneVsOneHead(8, 40)
    problem = objective.Objective(
        head, mh.Model(head, range(40)).inputs.encode(features), head.task(target, (4000,)), objective.Ranks(), 2**30
    )
    with Watch() as watch:
        problem.evaluate(problem.start())
    assert watch.multiplications == 2 * 4000 * 8 * 39


def test_the_penalty_is_scikit_learns():
    features, target = blobs()
    head = mh.SoftmaxHead(5, 4, dtype=torch.float64)
    mh.fit(head, features, target, l2=1 / (3 * 200), tol=1e-16)
    peer = LogisticRegression(C=3, solver="newton-cholesky", tol=1e-12).fit(features.double(), target)
    near(head.weight, peer.coef_, 1e-7)
    near(head.bias, peer.intercept_, 1e-7)


@pytest.mark.parametrize("method", METHODS)
def test_a_weight_of_four_is_four_rows_and_an_ignored_row_is_none(method):
    features, target = blobs(40, multilabel=method == "multilabel")
    rows = torch.cat([torch.arange(30), torch.zeros(3).long()])
    repeated = mh.fit(mh.METHODS[method](5, 4), features[rows], target[rows], l2=0.01, tol=1e-14)
    target = target.long()
    target[30:] = -100
    weighted = mh.fit(mh.METHODS[method](5, 4), features, target, l2=0.01, tol=1e-14, sample_weight=[4] + [1] * 39)
    near(weighted.weight, repeated.weight, 1e-6)


@pytest.mark.parametrize("method", ["softmax", "ovr", "ovo"])
@pytest.mark.parametrize("l2", [0.01, "auto"])
def test_a_class_with_no_rows_is_pinned(method, l2):
    features, target = blobs(90, classes=3)
    head, without = mh.METHODS[method](5, 4), mh.METHODS[method](5, 3)
    with pytest.warns(mh.DataWarning, match="without rows in training: 'b'"):
        result = mh.fit(head, features, target + (target > 0), l2=l2, tol=1e-10, class_names="abcd")
    mh.fit(without, features, target, l2=result.l2, tol=1e-10)
    assert result.converged
    assert head.bias.isfinite().all()
    probs = head.predict_proba(features)
    assert probs[:, 1].max() <= (0.01 if method == "ovo" else 0)  # coupling leaves even a sure loser a little
    near(probs[:, [0, 2, 3]] / (1 - probs[:, 1:2]), without.predict_proba(features), 1e-4)
    assert (head.predict(100 * features) != 1).all()


def test_constant_labels_are_pinned():
    features, target = blobs(multilabel=True)
    target[:, 1], target[:, 2] = False, True
    head = mh.MultiLabelHead(5, 4)
    with pytest.warns(mh.DataWarning, match="always 0 or always 1 in training: 1, 2"):
        assert mh.fit(head, features, target).converged
    near(head.predict_proba(features)[:, 1:3], target[:, 1:3], 0)


@pytest.mark.parametrize("method", METHODS)
def test_separable_rows_without_a_penalty_have_no_optimum(method):
    features, target = blobs(40, distance=20)
    head = mh.METHODS[method](5, 4)
    target = torch.eye(4)[target] if head.multilabel else target
    with pytest.warns(mh.ConvergenceWarning, match="no finite optimum"):
        result = mh.fit(head, features, target, l2=0)
    assert (result.status, result.iterations < 30) == ("separable", True)
    assert (head.predict(features) == target).all()


def test_overlapping_rows_need_no_penalty():
    assert_solved(dataclasses.replace(plain_problem("ovr", width=2), l2=0))


def test_stopping_short_is_loud():
    with pytest.warns(mh.ConvergenceWarning, match="out of iterations after 2 .* Raise max_iterations"):
        assert not mh.fit(mh.SoftmaxHead(5, 4), *blobs(), l2=1e-6, max_iterations=2).converged


@pytest.mark.parametrize(
    "options",
    [
        {"l2": -1},
        {"l2": "big"},
        {"l2": []},
        {"tol": 0},
        {"groups": ["a"]},
        {"validation": (torch.zeros(2, 3), [0, 1])},
        {"memory_budget": 0},
        {"sample_weight": [0] * 200},
    ],
)
def test_bad_settings_leave_the_head_as_it_was(options):
    head = mh.SoftmaxHead(5, 4)
    head.temperature, before = 2.0, head.weight.clone()
    with pytest.raises(mh.InputError):
        mh.fit(head, *blobs(), **options)
    assert (head.weight == before).all()
    assert head.temperature == 2


def test_a_fit_repeats_exactly_reports_progress_and_ignores_autocast(as_if_large):
    features, target = blobs(3000, 40)
    news, state = [], None
    first = mh.fit(mh.SoftmaxHead(40, 4), features, target, l2=1e-4, progress=news.append)
    head = mh.SoftmaxHead(40, 4)
    state = torch.get_rng_state()
    with torch.autocast("cpu"):
        second = mh.fit(head, features.view(30, 100, 40), target.view(30, 100), l2=1e-4)
    assert (first.weight == second.weight).all()
    assert (torch.get_rng_state() == state).all()
    assert [step.iteration for step in news] == list(range(first.iterations + 1))


def test_tensor_cores_are_left_behind_before_the_end(as_if_large, monkeypatch):
    """On a CPU the switch changes no arithmetic, but the order of events is a GPU's."""
    monkeypatch.setattr(objective.Objective, "allow_tensor_cores", lambda self: setattr(self, "rough", True))
    seen, evaluate = [], objective.Objective.evaluate
    monkeypatch.setattr(
        objective.Objective, "evaluate", lambda self, *args: seen.append(self.rough) or evaluate(self, *args)
    )
    before = torch.backends.cuda.matmul.fp32_precision
    assert_solved(plain_problem("softmax"))
    assert (seen[0], seen[-2:]) == (True, [False, False])
    assert torch.backends.cuda.matmul.fp32_precision == before


@pytest.mark.parametrize("method", METHODS)
def test_a_path_solves_each_penalty_in_the_order_given(method, as_if_large):
    problem, penalties = plain_problem(method), [1e-3, 1e-1, 1e-6, 1e-2, 1e-4]
    results = mh.fit_path(head := problem.head(), problem.features, problem.target, l2=penalties)
    for l2, result in zip(penalties, results, strict=True):
        own = dataclasses.replace(problem, l2=l2)
        assert result.l2 == l2
        assert own.value(result.weight, result.bias) <= own.optimum() * (1 + 1e-4)
    near(head.weight, results[-1].weight, 0)


@pytest.mark.parametrize(
    ("data", "method", "c", "optimum"),
    [
        ("mnist", "softmax", 1, 0.232118),
        ("mnist", "ovr", 1, 0.600402),
        ("mnist", "ovo", 1, 0.239605),
        ("banking77", "softmax", 100, 0.099898),
        ("banking77", "ovr", 100, 0.288430),
        ("banking77", "ovo", 100, 0.745299),
        ("goemotions", "multilabel", 10, 2.757427),
    ],
)
def test_known_optima_of_real_data(real_data, data, method, c, optimum):
    if data == "mnist":
        train = mnist(str(real_data / data)).train
        features, target, classes = train.features.take(), train.target, 10
    else:
        arrays = np.load(real_data / data / "train.npz")
        features, target, classes = arrays["features"], arrays["target"], len(arrays["classes"])
    result = mh.fit(mh.METHODS[method](features.shape[1], classes), features, target, l2=1 / (c * len(target)))
    assert result.converged
    assert result.objective == pytest.approx(optimum, rel=1e-4)
