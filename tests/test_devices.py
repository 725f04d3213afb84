"""The branches for a GPU and for Apple's MPS, on the pretend device. Each result is held to the CPU's."""

import copy
import threading

import pytest
import torch
from helpers import blobs, near
from pretend_device import PretendDevice
from reference import outlier_problem

import manyheads as mh
from manyheads._utils.devices import matmul_precision
from manyheads.estimator import HeadClassifier
from manyheads.heads import HEADS
from manyheads.heads.scored import score_rows
from manyheads.metrics.measure import measure
from manyheads.solver import blocks, objective
from manyheads.solver.objective import class_totals
from manyheads.training.accumulator import MetricAccumulator

KINDS = ["cuda", "mps"]


def test_the_pretend_device_refuses_what_a_real_one_would():
    with PretendDevice("mps"):
        there = torch.ones(2, device="mps")
        for mistake in (lambda: there + torch.ones(2), there.numpy, there.double):
            with pytest.raises((RuntimeError, TypeError)):
                mistake()
        assert ((there + 1).device.type, there.cpu().numpy().sum()) == ("mps", 2)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("method", mh.METHODS)
def test_fit_calibrate_decide_and_predict(method, kind):
    def answers(device):
        head = mh.METHODS[method](5, 4, device=device)
        features, target = (part.to(device) for part in blobs(multilabel=head.multilabel))
        weights = {"pos_weight" if head.multilabel else "class_weight": [1.0, 2.0, 1.0, 0.5]}
        mh.fit(head, features, target, l2=[0.1, 0.01], tol=1e-8, **weights)
        mh.calibrate(head, features, target)
        mh.set_priors(head, mh.estimate_priors(head, features) / 2)
        (mh.tune_thresholds if head.multilabel else mh.conformalize)(head, features, target)
        decided = (head.predict if head.multilabel else head.predict_set)(features)
        results = [head.predict_proba(features), head.predict_top_k(features, 2).probabilities, head.predict(features)]
        assert {result.device.type for result in (*results, decided, head.temperature)} == {device}
        return [result.cpu().float() for result in (*results[:2], decided.float().mean())]

    with PretendDevice(kind):
        there = answers(kind)
    for one, other in zip(there, answers("cpu"), strict=True):
        near(one, other, 0.01)


@pytest.mark.parametrize("form", ["dense", "sparse", "streamed"])
@pytest.mark.parametrize("method", mh.METHODS)
def test_a_large_fit_from_host_features(method, form, monkeypatch):
    monkeypatch.setattr("manyheads.solver.problem._SMALL_ENTRIES", 0)
    features, target = blobs(3000, 40, 6, multilabel=method == "multilabel", distance=0.3)
    given = features.relu().to_sparse_csr() if form == "sparse" else features
    options = {"l2": 1e-3, "memory_budget": 500_000 if form == "streamed" else None}
    expected = mh.fit(mh.METHODS[method](40, 6), given, target, **options)
    with PretendDevice("cuda") as gpu:
        result = mh.fit(mh.METHODS[method](40, 6, device="cuda"), given, target, **options)
    assert result.converged
    assert result.objective == pytest.approx(expected.objective, rel=1e-4)
    assert (gpu.uploaded_bytes < 2 * features.nbytes) == (form != "streamed")


def test_the_search_uploads_the_features_once():
    features, target = blobs(2000, 100)
    with PretendDevice("cuda") as gpu:
        mh.fit(mh.SoftmaxHead(100, 4, device="cuda"), features, target)
    assert gpu.uploaded_bytes < 1.5 * features.nbytes


@pytest.mark.parametrize("kind", KINDS)
def test_the_estimator_with_float64(kind):
    features, target = (part.double().numpy() for part in blobs())
    with PretendDevice(kind):
        there = HeadClassifier(device=kind).fit(features, target)
    near(there.coef_, HeadClassifier().fit(features, target).coef_, 1e-7)


@pytest.mark.parametrize("seed", [16, 18])
def test_outliers(seed):
    problem = outlier_problem(seed, rows=600, width=4)
    with PretendDevice("cuda"):
        result = mh.fit(problem.head().to("cuda"), problem.features, problem.target, l2=problem.l2)
    assert result.objective == pytest.approx(problem.optimum(), rel=1e-4)


@pytest.mark.parametrize("method", mh.METHODS)
def test_cuda_as_the_default_device(method):
    features, target = blobs(multilabel=method == "multilabel")
    expected = mh.fit(mh.METHODS[method](5, 4), features, target, groups=torch.arange(200) // 2)
    with PretendDevice("cuda", is_default=True):
        head = mh.METHODS[method](5, 4)
        result = mh.fit(head, features, target, groups=torch.arange(200) // 2)
        mh.calibrate(head, features, target)
        assert head.predict(features).is_cuda
    assert (result.l2, result.objective) == pytest.approx((expected.l2, expected.objective), rel=1e-3)


def test_tf32_is_left_early_and_never_ends_a_fit(monkeypatch):
    """TF32 keeps 10 bits of each operand, which is coarse beside the spread of columns that lie far from 0."""
    monkeypatch.setattr("manyheads.solver.problem._SMALL_ENTRIES", 0)
    features, target = blobs(3000, 30, 6, distance=0.4)
    features, precisions = features + 20, []
    expected = mh.fit(mh.OneVsOneHead(30, 6), features, target, l2=1e-4)
    exact_scores = blocks.BatchedBlock.scores

    def rounded(tensor):
        return (tensor.view(torch.int32) + 2**12 & -(2**13)).view(torch.float32)

    def scores(block, point):
        precisions.append(torch.backends.cuda.matmul.fp32_precision)
        if precisions[-1] == "tf32":
            block, point = copy.copy(block), rounded(point.contiguous())
            block.features = rounded(block.features)
        return exact_scores(block, point)

    monkeypatch.setattr(blocks.BatchedBlock, "scores", scores)
    with PretendDevice("cuda"):
        result = mh.fit(mh.OneVsOneHead(30, 6, device="cuda"), features, target, l2=1e-4)
    assert (precisions[0], precisions[-1]) == ("tf32", "ieee")
    assert result.objective == pytest.approx(expected.objective, rel=1e-4)
    assert result.passes <= expected.passes + 5


def test_a_fit_leaves_an_inherited_precision_inherited():
    try:
        torch.backends.fp32_precision = "tf32"
        mh.fit(mh.SoftmaxHead(5, 4), *blobs(), l2=0.1)
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
        torch.backends.fp32_precision = "ieee"
        assert torch.backends.cuda.matmul.fp32_precision == "ieee"
    finally:
        torch.backends.fp32_precision = "none"


def test_threads_that_overlap_leave_the_precision_as_it_was():
    entered, left, seen = threading.Event(), threading.Event(), []

    def second():
        with matmul_precision("ieee"), matmul_precision("tf32"):
            seen.append(torch.backends.cuda.matmul.fp32_precision)
            entered.set()
            left.wait()
            seen.append(torch.backends.cuda.matmul.fp32_precision)

    before, thread = torch.backends.cuda.matmul.fp32_precision, threading.Thread(target=second)
    with matmul_precision("ieee"):
        thread.start()
        entered.wait()
    left.set()
    thread.join()
    assert (*seen, torch.backends.cuda.matmul.fp32_precision) == ("ieee", "tf32", before)


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("method", mh.METHODS)
def test_a_fit_and_its_decisions_under_deterministic_algorithms(method, is_sparse, monkeypatch):
    monkeypatch.setattr("manyheads.solver.problem._SMALL_ENTRIES", 0)
    features, target = blobs(600, 10, 4, multilabel=method == "multilabel")
    features = features.relu().to_sparse_csr() if is_sparse else features
    torch.use_deterministic_algorithms(True)
    try:
        with PretendDevice("cuda"):
            head = mh.METHODS[method](10, 4, device="cuda")
            assert mh.fit(head, features, target, l2=[0.1, 0.01]).converged
            mh.calibrate(head, features, target)
            (mh.tune_thresholds if head.multilabel else mh.conformalize)(head, features, target)
            assert measure(head, score_rows(head.scoring(features, target)), None, None).figures["accuracy"] > 0.3
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("name", HEADS)
def test_the_dense_route_and_predictions_never_wait(name):
    with PretendDevice("cuda") as gpu:
        head, teacher = HEADS[name](5, 4, device="cuda"), HEADS[name](5, 4, device="cuda")
        features, target = (part.cuda() for part in blobs(multilabel=head.multilabel))
        weight, by_class = torch.rand(200, device="cuda"), torch.rand(4, device="cuda")
        targets = [target, target.long().masked_fill(torch.rand(target.shape, device="cuda") < 0.3, -100)]
        if head.multilabel:
            targets += [target.float(), mh.LabelIndices(torch.randint(-1, 4, (200, 2), device="cuda"))]
        elif name in ("softmax", "ovr"):
            targets.append(torch.rand(200, 4, device="cuda"))
        head.temperature = 2.0
        if not head.multilabel:
            mh.conformalize(head, features, target)
        head.predict(features)  # which checks the weights, once
        gpu.waits = 0
        for own in targets:
            for options in (
                {},
                {"sample_weight": weight},
                {"pos_weight" if head.multilabel else "class_weight": by_class},
            ):
                head.loss(features, own, label_smoothing=0.1, **options).backward()
            head.loss_from_logits(head(features), own, denominator=7).backward()
            head.log_prob(features, own).sum().backward()
        head.kl_div(features, teacher, features, sample_weight=weight).backward()
        for head.memory_budget in (None, 2000):
            for predict in (head.predict, head.predict_proba, head.predict if head.multilabel else head.predict_set):
                predict(features)
            head.predict_top_k(features, 2)
        assert gpu.waits == 0


def test_the_ordinary_loss_takes_few_launches():
    """To torch's three, one finds the ignored rows, two keep any NaN of theirs out, and three make the mean."""
    with PretendDevice("cuda") as gpu:
        head, (features, target) = mh.SoftmaxHead(5, 4, device="cuda"), (part.cuda() for part in blobs())
        gpu.launches = 0
        head.loss(features, target)
        assert gpu.launches <= 9


@pytest.mark.parametrize("budget", [None, 2000])
@pytest.mark.parametrize("method", mh.METHODS)
def test_a_bad_target_or_weight_fails_on_the_device(method, budget):
    with PretendDevice("cuda"):
        head = mh.METHODS[method](5, 4, device="cuda", memory_budget=budget)
        features, target = (part.cuda() for part in blobs(multilabel=head.multilabel))
        for wrong in (7, -1):
            with pytest.raises((RuntimeError, IndexError), match="out of"):
                head.loss(features, torch.full_like(target, wrong, dtype=torch.long))
        with pytest.raises(mh.InputError, match="target holds 7"):  # a fit waits for the device anyway
            mh.fit(head, features, torch.full_like(target, 7, dtype=torch.long))
        head.weight.data[0, 0] = torch.nan
        with pytest.raises(RuntimeError, match="scores hold NaN"):
            head.predict(features)


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("form", ["indices", "sparse", "classes"])
def test_the_bounded_loss_waits_once(form, is_weighted):
    head = (mh.SoftmaxHead if form == "classes" else mh.MultiLabelHead)(5, 300, memory_budget=40_000)
    features, indices = torch.randn(400, 5), torch.randint(-100, 300, (400, 3))
    table = torch.zeros(400, 301, dtype=torch.bool).scatter(1, indices.clamp(min=-1) + 1, True)[:, 1:]
    weight = torch.rand(400).round() if is_weighted else None
    expected = loss_and_gradients(
        head, features, table if head.multilabel else indices[:, 0].abs(), sample_weight=weight
    )
    with PretendDevice("cuda") as gpu:
        targets = {"indices": mh.LabelIndices(indices.cuda()), "sparse": table.to_sparse_csr().cuda()}
        target, head, features = targets.get(form, indices[:, 0].abs().cuda()), head.to("cuda"), features.cuda()
        weight = weight.cuda() if is_weighted else None
        gpu.waits = 0
        head.loss(features, target, sample_weight=weight).backward()
        assert gpu.waits == 1
        there = loss_and_gradients(head, features, target, sample_weight=weight)
    for one, other in zip(there, expected, strict=True):
        torch.testing.assert_close(one, other, rtol=1e-4, atol=1e-3)


def loss_and_gradients(head, features, target, **options):
    features = features.clone().requires_grad_()
    loss = head.loss(features, target, **options)
    return [part.cpu() for part in (loss, *torch.autograd.grad(loss.square().sum(), [features, *head.parameters()]))]


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("method", mh.METHODS)
def test_the_bounded_loss(method, kind, reduction):
    head = mh.METHODS[method](5, 6, memory_budget=4000)
    if method == "ovr":
        head.register_forward_hook(lambda module, inputs, scores: scores.tanh())
    features, target = blobs(300, 5, 6, multilabel=head.multilabel)
    target = target if head.multilabel else (target * torch.rand(300)).long()  # classes of very different sizes
    options = {"reduction": reduction, "sample_weight": torch.rand(300).double().numpy()}
    expected = loss_and_gradients(head, features, target, **options)
    with PretendDevice(kind):
        there = loss_and_gradients(copy.deepcopy(head).to(kind), features.to(kind), target, **options)
    for one, other in zip(there, expected, strict=True):
        torch.testing.assert_close(one, other, rtol=1e-4, atol=1e-4)


def test_one_vs_one_takes_few_launches():
    features, target = blobs(2000, 64, 100)
    with PretendDevice("cuda") as gpu:
        head = mh.OneVsOneHead(64, 100, device="cuda", memory_budget=2**26)  # too small for all pairs
        features, target = features.cuda(), target.cuda()
        gpu.launches = 0
        head.loss(features.requires_grad_(), target).backward()
        assert gpu.launches < 150
        setup = objective.Setup(head.out_features, True, objective.Ranks(), 2**33)
        problem = objective.Objective(
            objective.Matrix(features.detach()), head.task(target, (2000,)), setup, torch.float32
        )
        start, gpu.launches = problem.start(), 0
        problem.evaluate(start)
        assert gpu.launches < 150


def test_the_loss_of_a_language_model_takes_few_launches():
    """16,384 tokens and 128,256 classes under 1 GiB, with the rows and the classes each a 64th as many."""
    with PretendDevice("cuda") as gpu:
        head = mh.SoftmaxHead(8, 2004, False, "cuda", torch.bfloat16, memory_budget=2**30 // 64**2)
        features = torch.randn(256, 8, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        target, gpu.launches = torch.randint(2004, (256,), device="cuda"), 0
        head.loss(features, target).backward()
    assert gpu.launches < 1000


def test_many_labels_are_not_counted_row_by_row():
    with PretendDevice("cuda") as gpu:
        task = mh.MultiLabelHead(1, 70_000, device="cuda").task(mh.LabelIndices(torch.arange(200)[:, None]), (200,))
        gpu.launches = 0
        near(class_totals(task)[199:201], [1, 0], 0)
    assert gpu.launches < 50


@pytest.mark.parametrize("kind", KINDS)
def test_the_sampler(kind):
    logits, settings = torch.randn(3, 1000), {"temperature": 0.7, "top_k": 50, "top_p": 0.9, "min_p": 0.01}
    with PretendDevice(kind):
        there = logits.to(kind)
        probs, temperatures = mh.token_probs(there, **settings), mh.temperature_for(there, entropy_bits=3)
        tokens = mh.sample(there[:1].expand(2000, -1), **settings, generator=torch.Generator(kind).manual_seed(0))
        assert {result.device.type for result in (probs, temperatures, tokens, mh.sample(there))} == {kind}
    near(probs, mh.token_probs(logits, **settings), 1e-6)
    near(temperatures, mh.temperature_for(logits, entropy_bits=3), 1e-5)
    near(tokens.bincount(minlength=1000) / 2000, probs[0], 0.03)


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"top_p": 0.8}, {"top_k": 7, "top_p": 0.9, "min_p": 0.1}])
def test_with_plain_settings_the_sampler_waits_once_and_breaks_ties_as_on_a_cpu(settings):
    logits = torch.randint(6, (50, 40)).float()
    with PretendDevice("cuda") as gpu:
        there, gpu.waits = logits.cuda(), 0
        mh.sample(there, **settings, generator=[torch.Generator("cuda") for _ in logits], return_log_prob=True)
        assert gpu.waits == 1
        probs = mh.token_probs(there, **settings)
    near(probs, mh.token_probs(logits, **settings), 1e-6)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("budget", [None, 4000])
def test_the_last_layer_of_a_large_model(kind, budget):
    def values(head, teacher, features, target):
        parts = [head.loss(features, target, "none", z_loss=0.1), head.kl_div(features, teacher, features, "none")]
        parts += head.log_prob(features, target, temperature=0.5, return_entropy=True)
        return torch.cat([*parts, torch.autograd.grad(sum(parts).sum(), head.weight)[0].flatten()])

    head, teacher = mh.CosineHead(5, 4, scale=3, memory_budget=budget), mh.SoftmaxHead(5, 4, softcap=2)
    expected = values(head, teacher, *blobs())
    with PretendDevice(kind):
        there = values(head.to(kind), teacher.to(kind), *(part.to(kind) for part in blobs()))
        embedded, _ = mh.embed(teacher, [blobs()])
        assert embedded.device.type == "cpu"
    near(there, expected, 1e-3)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("method", ["ovo", "multilabel"])
def test_validation(method, kind):
    head = mh.METHODS[method](5, 4)
    head.temperature = 2.0
    features, target = blobs(multilabel=head.multilabel)

    def measured(head, features):
        accumulator = MetricAccumulator(head, None, is_shared=False)
        with torch.no_grad():
            accumulator.add(head, features, head.task(target, (200,)))
        figures = accumulator.compute().figures
        return [figures[name] for name in ("accuracy", "log_loss", "loss", "weighted_log_loss")]

    expected = measured(head, features)
    with PretendDevice(kind):
        assert measured(head.to(kind), features.to(kind)) == pytest.approx(expected, rel=1e-5)
