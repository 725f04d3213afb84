"""The losses of a bare weight, and scale, soft-cap and z-loss, against the plain expressions."""

import itertools

import pytest
import torch
from helpers import Watch, near, same_gradients
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import manyheads as mh

BUDGETS = [None, 3000, 1]


def operands(dtype=torch.float64):
    features, weight, bias = (torch.randn(shape, dtype=dtype, requires_grad=True) for shape in ((3, 7, 5), (11, 5), 11))
    target = torch.randint(11, (3, 7))
    target[1, 2:] = -100
    return features, weight, bias, target


def plain_logits(features, weight, bias, scale, cap):
    logits = functional.linear(features, weight, bias) * (1 if scale is None else scale)
    return logits if cap is None else cap * torch.tanh(logits / cap)


@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(("scale", "cap", "z"), list(itertools.product([None, 0.3], [None, 2.0], [0, 0.1])))
def test_cross_entropy_with_scale_cap_and_z_loss(budget, reduction, scale, cap, z):
    features, weight, bias, target = operands()
    logits, counts = plain_logits(features, weight, bias, scale, cap), target >= 0
    rows = functional.cross_entropy(logits.movedim(-1, 1), target, reduction="none", label_smoothing=0.1)
    rows = rows + z * logits.logsumexp(-1).square() * counts
    expected = rows if reduction == "none" else rows.sum() / counts.sum()
    shaping = {"logit_scale": scale, "softcap": cap, "memory_budget": budget}
    options = {"z_loss": z, "reduction": reduction, "label_smoothing": 0.1}
    loss = mh.linear_cross_entropy(features, weight, target, bias, **shaping, **options)
    same_gradients(loss, expected, features, weight, bias)
    for is_wrapped in (False, True):
        layer = torch.nn.Linear(5, 11)
        layer.weight, layer.bias = torch.nn.Parameter(weight), torch.nn.Parameter(bias)
        if is_wrapped:
            layer.register_forward_hook(lambda *_: None)
        head = mh.SoftmaxHead.from_linear(layer, **shaping)
        near(head(features), logits, 1e-12)
        same_gradients(head.loss(features, target, **options), expected, features)


@pytest.mark.parametrize("classes", [2048, 2049, 5003])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_classes_that_take_several_products(classes, has_bias, is_sparse):
    features, weight = torch.randn(40, 5, dtype=torch.float64), torch.randn(classes, 5).double().requires_grad_()
    bias, target = torch.randn(classes).double() if has_bias else None, torch.randint(classes, (40,))
    expected = functional.cross_entropy(functional.linear(features, weight, bias), target)
    features = features.to_sparse() if is_sparse else features
    same_gradients(mh.linear_cross_entropy(features, weight, target, bias, memory_budget=2**18), expected, weight)


@pytest.mark.parametrize("budget", BUDGETS)
def test_binary_cross_entropy_and_a_scale_that_is_learnt(budget):
    (features, weight, bias, _), scale = operands(), torch.tensor([1.7], dtype=torch.float64, requires_grad=True)
    target, pos_weight = torch.rand(3, 7, 11) < 0.3, torch.rand(11).double()
    logits = plain_logits(features, weight, bias, scale, 3.0)
    expected = functional.binary_cross_entropy_with_logits(logits, target.double(), pos_weight=pos_weight) * 11
    options = {"logit_scale": scale, "softcap": 3, "pos_weight": pos_weight, "memory_budget": budget}
    loss = mh.linear_binary_cross_entropy(features, weight, target, bias, **options)
    same_gradients(loss, expected, features, weight, bias, scale)


@pytest.mark.parametrize("budget", BUDGETS)
def test_a_target_that_needs_a_gradient_gets_one_for_a_computed_weight(budget):
    features, weight, _, _ = operands()
    target = torch.randn(3, 7, 11, dtype=torch.float64, requires_grad=True)
    expected = functional.cross_entropy((features @ (2 * weight).T).movedim(-1, 1), target.softmax(-1).movedim(-1, 1))
    loss = mh.linear_cross_entropy(features, 2 * weight, target.softmax(-1), memory_budget=budget)
    same_gradients(loss, expected, features, weight, target)


@pytest.mark.parametrize("budget", [None, 2**20])
@pytest.mark.parametrize("is_hooked", [False, True])
def test_ignored_rows_cost_no_product(budget, is_hooked):
    head, features = mh.SoftmaxHead(32, 2000, memory_budget=budget), torch.randn(400, 32, requires_grad=True)
    if is_hooked:
        head.register_forward_hook(lambda module, inputs, scores: scores.tanh())
    costs = []
    for target in (torch.arange(400), torch.arange(400).masked_fill(torch.arange(400) % 2 == 0, -100)):
        with Watch() as watch:
            (loss := head.loss(features, target)).backward()
        near(loss, functional.cross_entropy(head(features), target), 1e-5)
        costs.append(watch.multiplications)
    # A hook may mix the rows of a batch that it sees whole.
    assert costs[1] / costs[0] == pytest.approx(1 if is_hooked and not budget else 0.5, abs=0.02)


def test_cap_and_z_loss_take_three_products_and_no_whole_table():
    features, weight = torch.randn(300, 8, requires_grad=True), torch.randn(1000, 8, requires_grad=True)
    with Watch() as watch:
        options = {"softcap": 5, "z_loss": 0.1, "logit_scale": 2, "memory_budget": 2**18}
        mh.linear_cross_entropy(features, weight, torch.arange(300), **options).backward()
    assert watch.multiplications == 3 * 300 * 8 * 1000
    assert 4 * watch.largest <= 2**18


def test_it_runs_under_activation_checkpointing_once_in_each_direction():
    (features, weight, _, target), calls = operands(), []

    def loss(features):
        calls.append(1)
        return mh.linear_cross_entropy(features.sin(), weight, target, softcap=2, memory_budget=500)

    checkpointed = checkpoint(loss, features, use_reentrant=False)
    same_gradients(checkpointed, loss(features), features, weight)
    assert len(calls) == 3


@pytest.mark.parametrize("budget", [None, 500])
def test_it_compiles(budget):
    features, weight, bias, target = operands()

    def loss(features):
        return mh.linear_cross_entropy(features, weight, target, bias, softcap=2.0, z_loss=0.1, memory_budget=budget)

    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=budget is None, backend="aot_eager")
    same_gradients(compiled(features), loss(features), features, weight)


def test_scale_and_cap_are_saved_and_keep_the_exact_fit_away(tmp_path):
    head, features = mh.OneVsOneHead(5, 3, logit_scale=4, softcap=1), torch.randn(9, 5)
    mh.Model(head, list("abc")).save(tmp_path / "model")
    near(mh.load(tmp_path / "model").head(features), (4 * functional.linear(features, head.weight, head.bias)).tanh())
    with pytest.raises(mh.InputError, match="a logit_scale and a softcap"):
        mh.fit(head, features, torch.arange(9) % 3)


def test_bad_arguments_are_named():
    features, weight, bias, target = operands()
    for given, message in [
        ({"softcap": 0}, "softcap is 0"),
        ({"logit_scale": torch.ones(2)}, "logit_scale is"),
        ({"z_loss": -1}, "z_loss is -1"),
        ({"bias": bias[1:]}, r"bias is .*\(10,\)"),
        ({"weight": weight.T}, "reads 11"),
        ({"weight": torch.nn.Linear(5, 11)}, "weight is a Linear"),
    ]:
        with pytest.raises(mh.InputError, match=message):
            mh.linear_cross_entropy(**{"features": features, "weight": weight, "target": target} | given)
    with pytest.raises(mh.InputError, match="OneVsRestHead has none"):
        mh.OneVsRestHead(5, 11).loss(features, target, z_loss=0.1)


@pytest.mark.parametrize("budget", BUDGETS)
def test_nan_in_an_ignored_row_reaches_no_gradient(budget):
    (features, weight, _, target), scale = operands(), torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    spoilt = features.masked_fill(target[..., None] < 0, torch.nan)
    losses = (
        mh.linear_cross_entropy(x, weight, target, logit_scale=scale, memory_budget=budget) for x in (spoilt, features)
    )
    same_gradients(*losses, features, weight, scale)
