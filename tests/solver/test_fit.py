import copy
import dataclasses
import functools
import warnings

import numpy as np
import pytest
import torch
from helpers import Watch, blobs, near, needs_whole_install
from reference import Problem, awkward_problem, outlier_problem
from scipy import sparse
from sklearn.linear_model import LogisticRegression

import manyheads as mh
from manyheads.data import mnist
from manyheads.solver import objective
from manyheads.solver.problem import MergedColumns
from manyheads.solver.sample import Sample
from manyheads.solver.stopping import gap_bound

METHODS = list(mh.METHODS)


@pytest.fixture
def as_if_large(monkeypatch):
    """Small problems get Newton's method, and the smallest float64. This makes them take the route of large ones."""
    monkeypatch.setattr("manyheads.solver.problem._SMALL_ENTRIES", 0)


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
@pytest.mark.parametrize("seed", [*range(120), 277, 746])
def test_converged_is_true_to_its_word(seed, as_if_large, device):
    assert_solved(awkward_problem(seed), device=device)


@pytest.mark.filterwarnings("ignore::manyheads.DataWarning")
@pytest.mark.parametrize("seed", [*range(120, 150), 198, 222, 274, 322, 344, 408, 701])
def test_small_awkward_problems(seed):
    assert_solved(awkward_problem(seed))


@pytest.mark.filterwarnings("ignore::manyheads.DataWarning")
@pytest.mark.parametrize("seed", [6, 69, 88, 121, 132])
def test_larger_problems_that_hide_a_flat_direction(seed, as_if_large):
    assert_solved(awkward_problem(seed, size=4))


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("seed", range(16))
def test_heavy_tails_and_outliers(seed, is_large, monkeypatch):
    if is_large:
        monkeypatch.setattr("manyheads.solver.problem._SMALL_ENTRIES", 0)
    assert assert_solved(outlier_problem(seed, rows=1500, width=8)).iterations <= 200


@pytest.mark.parametrize("seed", range(8))
def test_an_outlying_row_hides_nothing_from_the_stopping_rule(seed):
    """With about as many columns as rows, the loss is tiny, and so is the curvature that a gradient is held to."""
    target = np.arange(40) % 2
    features = (np.random.default_rng(seed).normal(size=(40, 30)) + target[:, None]).astype(np.float32)
    features[0] *= 1e8
    assert_solved(Problem("softmax", features, target, 2, 1e-6, np.ones(40)))


@pytest.mark.parametrize("tails", ["extreme cells", "Cauchy"])
def test_outliers_among_many_rows(tails):
    features, target = blobs(30_000, 64, 3, distance=0.3)
    if tails == "Cauchy":
        features += torch.empty_like(features).cauchy_()
    else:
        features[7] *= 1000
        features[[5, 900, 7000], [1, 5, 9]] = 99_999
    problem = Problem("softmax", features.numpy(), target.numpy(), 3, 1e-4, np.ones(30_000))
    assert assert_solved(problem).iterations <= 200


def test_thousands_of_classes_of_two_rows():
    """torch's own L-BFGS, in float64, reaches 5.1551 on these rows."""
    torch.manual_seed(56)
    target = torch.arange(5000) % 2500
    features = torch.randn(2500, 16)[target] + torch.randn(5000, 16)
    result = mh.fit(mh.SoftmaxHead(16, 2500), features, target, l2=1e-3)
    assert (result.converged, result.objective) == (True, pytest.approx(5.1551, rel=1e-4))


def test_one_hot_columns_beside_correlated_numbers():
    rng, rows = np.random.default_rng(0), 8000
    numbers = rng.normal(size=(rows, 36)) @ (rng.normal(size=(36, 36)) * np.logspace(0, -2, 36)[:, None])
    categories = [sparse.eye_array(size).tocsr()[rng.zipf(1.3, rows) % size] for size in (20, 3000)]
    features = sparse.hstack([sparse.csr_array(numbers), *categories], "csr", np.float32)
    target = (features @ rng.normal(size=(features.shape[1], 5)) + rng.gumbel(size=(rows, 5))).argmax(1)
    head = mh.SoftmaxHead(features.shape[1], 5)
    result = mh.fit(head, features, target, l2=1 / rows, memory_budget=2**24)
    assert (result.converged, result.iterations < 60) == (True, True)
    assert result.objective == pytest.approx(mh.fit(head, features, target, l2=1 / rows, tol=1e-10).objective, rel=1e-4)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("fault", [None, "sorted", "extreme", "rare column"])
def test_a_tall_problem_starts_from_a_sample(method, fault):
    features, target = blobs(70_000, 3, 2, multilabel=method == "multilabel")
    if fault == "sorted":
        features, target = (part[features[:, 0].argsort()] for part in (features, target))
    elif fault == "extreme":
        features[[1, 2], 0] = torch.tensor([1e5, -1e5])
    elif fault == "rare column":
        features[:, 2] = 0
        features[[1, 3, 5], 2] = 1
    problem = Problem(method, features.numpy(), target.numpy(), 2, 1e-6, np.ones(70_000))
    assert assert_solved(problem, memory_budget=2**22).passes <= (60 if fault else 4)


@pytest.mark.parametrize("warm_start", [False, True])
def test_a_sample_keeps_to_the_budget(warm_start):
    features, target = blobs(250_000, 100, 2, distance=0.2)
    head, features = mh.SoftmaxHead(100, 2), features.half()
    with Watch() as watch:
        assert mh.fit(head, features, target, l2=1e-6, memory_budget=2**22, warm_start=warm_start).converged
    assert watch.largest <= 3 * len(features)


@pytest.mark.parametrize("seed", range(16))
def test_a_sample_bounds_the_gap_from_above(seed, as_if_large, monkeypatch):
    """The first rows differ from the others, and a loose tolerance asks for bounds far from the optimum too."""
    rng, rows, method, claims = np.random.default_rng(seed), 80_000, METHODS[seed % 4], []
    features = rng.standard_t(5, (rows, 4))
    features[:, 3] = features[:, 2] + 0.01 * rng.normal(size=rows)
    features[: rng.integers(2000), 0] *= 3
    scores = features @ rng.normal(size=(4, 3)) + rng.gumbel(size=(rows, 3))
    target = (scores > 1).astype(int) if method == "multilabel" else scores.argmax(1)
    weight = rng.exponential(size=rows) * (rng.random(rows) < 0.95) if seed >= 8 else np.ones(rows)
    problem = Problem(method, features.astype(np.float32), target, 3, 10 ** rng.uniform(-8, -5), weight)

    def noted(sample, descent, enough, gap_bound=Sample.gap_bound):
        claims.append((descent.value, gap_bound(sample, descent, enough)))
        return claims[-1][1]

    monkeypatch.setattr(Sample, "gap_bound", noted)
    for tol in (0.1, 1e-2, 1e-3, 1e-4):
        mh.fit(problem.head(), problem.features, target, l2=problem.l2, sample_weight=weight, tol=tol)
    optimum, proven = problem.optimum(), [(value, bound) for value, bound in claims if bound < np.inf]
    assert len(proven) >= 3
    assert all(value - bound <= optimum * (1 + 3e-7) for value, bound in proven)


def test_thousands_of_rows_in_rare_categories_do_not_crowd_out_the_others():
    rng, rows = np.random.default_rng(0), 60_000
    categories = [np.eye(60)[np.minimum(rng.zipf(exponent, rows), 60) - 1] for exponent in (1.5, 2, 3)]
    features = np.hstack([rng.normal(size=(rows, 5)), *categories]).astype(np.float32)
    target = (rng.logistic(size=rows) < 0.7 * features @ rng.normal(size=185)).astype(int)
    assert assert_solved(Problem("softmax", features, target, 2, 2 / rows, np.ones(rows))).passes <= 25


def test_a_small_softmax_of_correlated_columns_takes_few_passes():
    rng, rows = np.random.default_rng(0), 12_000
    features = rng.normal(size=(rows, 20)) * np.logspace(0, -2, 20) @ rng.normal(size=(20, 20))
    target = (features @ rng.normal(size=(20, 5)) + rng.gumbel(size=(rows, 5))).argmax(1)
    problem = Problem("softmax", features.astype(np.float32), target, 5, 1 / rows, np.ones(rows))
    assert assert_solved(problem).passes <= 80


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.uint8])
def test_labels_of_any_type_beside_float32_features(dtype, as_if_large):
    features, target = blobs(multilabel=True)
    head = mh.MultiLabelHead(5, 4, memory_budget=2**10)
    expected = mh.fit(head, features, target, l2=0.01).objective
    assert mh.fit(head, features, target.to(dtype), l2=0.01).objective == pytest.approx(expected)
    near(head.loss(features, target.to(dtype)), head.loss(features, target), 1e-6)


def test_a_dataframe_of_booleans_and_numbers():
    pd = pytest.importorskip("pandas")
    features, target = blobs()
    frame = pd.DataFrame({"x": features[:, 0], "high": features[:, 1] > 0, "count": pd.array(range(200), "Int64")})
    plain = np.column_stack([frame[name].astype(float) for name in frame])
    near(*(mh.fit(mh.SoftmaxHead(3, 4), form, target, l2=0.01).weight for form in (frame, plain)), 1e-9)


def rare_words(rows, seed):
    rng, target = np.random.default_rng(seed), np.arange(rows) % 4
    words = (rng.zipf(1.3, (rows, 8)) + 3 * target[:, None]) % 3000
    entries = (rng.normal(1, 1, words.size), (np.arange(rows).repeat(8), words.ravel()))
    return sparse.csr_array(entries, shape=(rows, 3000)), target


@pytest.mark.parametrize("method", ["softmax", "ovr", "ovo"])
def test_rare_and_empty_columns_are_merged_with_no_change_to_the_fit(method):
    (features, target), (held_out, held_out_target) = rare_words(120, 0), rare_words(60, 1)
    features.data[::50] = 0
    head, options = mh.METHODS[method](3000, 4, dtype=torch.float64), {"l2": [0.1, 0.01], "tol": 1e-14}
    assert MergedColumns.of(objective.Matrix.of(features)).features.width < 250
    dense = mh.fit(head, features.toarray(), target, validation=(held_out.toarray(), held_out_target), **options)
    for form in (held_out, held_out.toarray()):
        merged = mh.fit(head, features, target, validation=(form, held_out_target), **options)
        near(head.weight, dense.weight, 1e-5)
        near(merged.weight, dense.weight, 1e-5)
        assert merged.search.log_losses == pytest.approx(dense.search.log_losses, rel=0.01)


def test_a_missing_value_among_merged_columns_is_named_by_its_own_column():
    features, target = rare_words(120, 0)
    features.data[features.indptr[8] - 1] = np.nan
    with pytest.raises(mh.InputError, match=f"row 7, column {features.indices[features.indptr[8] - 1]} "):
        mh.fit(mh.SoftmaxHead(3000, 4), features, target, l2=0.1)


@pytest.mark.parametrize("seed", range(6))
def test_the_bound_is_never_below_the_true_gap(seed):
    problem, rng = plain_problem(["softmax", "ovr"][seed % 2], l2=0.01), torch.Generator().manual_seed(seed)
    head, features = problem.head().double(), torch.from_numpy(problem.features).double()
    best = mh.fit(head, features, problem.target, l2=0.01, tol=1e-14)
    setup = objective.Setup(4, True, objective.Ranks(), 2**30)
    own = objective.Objective(objective.Matrix(features), head.task(problem.target, (300,)), setup, torch.float64)
    own.l2, optimum = 0.01, own.start_from(best.weight, best.bias)
    for _ in range(20):
        point = own.evaluate(optimum + own.project(0.01 * torch.randn(optimum.shape, generator=rng).double()))
        assert gap_bound(own, point) >= point.value.sum() - problem.optimum()


@pytest.mark.parametrize("form", [np.asarray, np.asfortranarray, sparse.csr_array])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("rows", [100, 30_000])
def test_the_features_are_left_as_they_were(form, dtype, rows):
    features, target = blobs(rows, 40)
    given = form(features.numpy().astype(dtype))
    assert mh.fit(mh.SoftmaxHead(40, 4), given, target, l2=1e-3).converged
    assert np.array_equal(given.toarray() if sparse.issparse(given) else given, features.numpy())


@pytest.mark.filterwarnings("ignore::manyheads.DataWarning")
@pytest.mark.parametrize("present", [[0, 1], [0], [1]])
def test_two_classes_are_one_logit(present):
    features, target = blobs(classes=2)
    rows, head = torch.isin(target, torch.tensor(present)), mh.SoftmaxHead(5, 2, dtype=torch.float64)
    result = mh.fit(head, features[rows], target[rows], l2=0.01, tol=1e-14)
    value = head.loss(features[rows], target[rows]) + 0.01 / 2 * head.weight.square().sum()
    value.backward()
    near(result.objective, value, 1e-12)
    assert max(head.weight.grad.abs().max(), head.bias.grad.abs().max()) < 1e-7
    assert set(head.predict(features).tolist()) == set(present)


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


def test_a_pass_of_one_vs_one_costs_as_much_as_its_rows_pairs(as_if_large):
    features, target = blobs(4000, 8, 40)
    head = mh.OneVsOneHead(8, 40)
    setup = objective.Setup(head.out_features, True, objective.Ranks(), 2**30)
    problem = objective.Objective(objective.Matrix(features), head.task(target, (4000,)), setup, torch.float32)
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


@pytest.mark.parametrize("method", METHODS)
def test_pinned_classes_are_never_predicted_until_training_teaches_them(method, tmp_path):
    features, classes = blobs(600, 16, 6, distance=2)
    head, is_old = mh.METHODS[method](16, 6), classes < 4
    target = torch.eye(6)[classes] if head.multilabel else classes
    with pytest.warns(mh.DataWarning, match="in training: 4, 5"):
        result = mh.fit(head, features[is_old], target[is_old], l2=1e-3)
    reached = head.loss(features[is_old], target[is_old]) + 1e-3 / 2 * head.weight.square().sum()
    assert reached.item() == pytest.approx(result.objective, rel=2e-5)
    mh.Model(head, "abcdef").save(tmp_path / "model")
    hot = copy.deepcopy(head)
    hot.temperature = 100.0
    for one in (head, mh.load(tmp_path / "model").head, hot):
        rows = torch.cat([features, 100 * torch.randn(500, 16)])
        assert not one.predict_proba(rows)[:, 4:].any()
        assert not (one.predict(rows)[:, 4:] if head.multilabel else one.predict(rows) >= 4).any()
    optimizer = torch.optim.Adam(head.parameters(), lr=0.01)
    for _ in range(500):
        optimizer.zero_grad()
        head.loss(features, target).backward()
        optimizer.step()
    assert (head.predict(features) == target).float().mean() > 0.99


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
        {"l1": -1},
        {"l1": "auto", "l2": [1, 2]},
        {"l1": [1, 2, 3], "l2": [1, 2]},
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
    needs_whole_install()
    if data == "mnist":
        train = mnist(str(real_data / data)).train
        features, target, classes = train.features, train.target, 10
    else:
        arrays = np.load(real_data / data / "train.npz")
        features, target, classes = arrays["features"], arrays["target"], len(arrays["classes"])
    result = mh.fit(mh.METHODS[method](features.shape[1], classes), features, target, l2=1 / (c * len(target)))
    assert result.converged
    assert result.objective == pytest.approx(optimum, rel=1e-4)


def test_rows_of_very_different_lengths_among_many_classes():
    """L-BFGS alone reaches 2.365295 too, after 2,900 iterations."""
    rng, target = torch.Generator().manual_seed(0), torch.arange(2000) % 128
    features = 0.3 * torch.randn(128, 40, generator=rng)[target] + torch.randn(2000, 40, generator=rng)
    features *= (2 * torch.randn(2000, 1, generator=rng)).exp()
    result = mh.fit(mh.SoftmaxHead(40, 128), features, target, l2=1e-3)
    assert (result.converged, result.objective) == (True, pytest.approx(2.365295, rel=1e-4))


@pytest.mark.parametrize("rows", [400, 40_000])
@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_timestamps_get_a_right_head_or_a_refusal(rows, dtype):
    rng = np.random.default_rng(0)
    features = np.column_stack([rng.normal(size=(rows, 30)) * 10, 1.7e12 + rng.uniform(0, 1e5, rows)]).astype(dtype)
    target = features[:, -1] > 1.7e12 + 5e4
    with pytest.raises(mh.InputError, match="column 30 lies so far from 0"):
        mh.fit(mh.SoftmaxHead(31, 2), features, target, l2=1e-3)
    assert mh.fit(head := mh.SoftmaxHead(31, 2, dtype=torch.float64), features, target, l2=1e-3).converged
    assert (head.predict(torch.from_numpy(features)).numpy() == target).mean() > 0.99


@pytest.mark.parametrize("rows", [2000, 200_000])
def test_a_difference_that_only_float64_holds_is_not_rounded_away(rows):
    rng = np.random.default_rng(0)
    common, difference = rng.normal(size=(2, rows))
    features = np.column_stack([common, common + 1e-8 * difference, rng.normal(size=(rows, 70))])
    with warnings.catch_warnings(action="ignore", category=mh.ConvergenceWarning):
        result = mh.fit(
            mh.SoftmaxHead(72, 2, dtype=torch.float64), features, difference > 0, l2=1e-18, max_iterations=60
        )
    assert result.objective < 0.6 or not result.converged


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("fault", [None, "repeated rows", "far from 0", "scales"])
def test_wide_features_are_solved_in_the_span_of_their_rows(method, fault):
    problem = plain_problem(method, rows=40, width=1100)
    if fault == "repeated rows":
        problem.features[:10] = problem.features[11:21]
    problem.features += 300 * (fault == "far from 0")
    problem.features[:, 0] *= 1e5 if fault == "scales" else 1
    centred = problem.features - problem.features.mean(0, dtype=float)
    rotated = dataclasses.replace(problem, features=centred @ np.linalg.svd(centred, full_matrices=False).Vh.T)
    result = mh.fit(problem.head(), problem.features, problem.target, l2=problem.l2)
    assert result.converged
    assert problem.value(result.weight, result.bias) <= rotated.optimum() * (1 + 1e-4)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("l1", [0, 1e-3])
@pytest.mark.parametrize(("rows", "width"), [(300, 6), (20_000, 60), (40, 1100)])
def test_a_warm_start_is_shorter_and_a_wild_one_does_no_harm(method, l1, rows, width):
    problem = plain_problem(method, rows, width)
    fit = functools.partial(mh.fit, head := problem.head(), problem.features, problem.target, l2=1e-3, l1=l1)
    cold, warm = fit(), fit(warm_start=True)
    assert warm.iterations <= 1 < cold.iterations
    with torch.no_grad():
        head.weight.normal_(0, 1e6)[0, 0] = torch.nan
    wild = fit(warm_start=True)
    assert (wild.converged, wild.objective) == (True, pytest.approx(cold.objective, rel=2e-4))


@pytest.mark.parametrize(("scale", "l2"), [(1e-6, 1e-15), (1e9, 1e15)])
def test_weights_beyond_the_range_of_the_head_are_refused(scale, l2):
    features, target = blobs()
    with pytest.raises(mh.InputError, match=r"a head in torch\.float16 cannot hold its weight"):
        mh.fit(mh.SoftmaxHead(5, 4, dtype=torch.float16), features * scale, target, l2=l2)
