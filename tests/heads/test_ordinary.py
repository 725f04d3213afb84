"""The everyday calls: torch's own loss where it applies, and predictions that do no more than they must."""

import copy
import math

import pytest
import torch
from helpers import Operators, blobs, near
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import manyheads as mh
from manyheads.heads import HEADS


def by_its_task(head):
    """A copy whose `read_target` is its own, and so is not known to equal a loss of torch's."""
    other = copy.deepcopy(head)
    other.read_target = lambda target, reader: type(head).read_target(other, target, reader)
    return other


@pytest.mark.parametrize("seed", range(84))
def test_the_loss_of_features_of_logits_and_of_the_task_agree(seed, device):
    torch.manual_seed(seed)
    head = list(HEADS.values())[seed % 7](3, 5, device=device, dtype=torch.float64)
    ignoring, smooth, weighted, divided, is_soft, is_flat = (torch.rand(6) < 0.5).tolist()
    shape, ignore_index = (12,) if is_flat else (3, 4), [-100, 2, 255][seed % 3]
    features = torch.randn(*shape, 3, dtype=torch.float64, device=device, requires_grad=True)
    target = torch.rand(*shape, 5) if head.multilabel else torch.randint(5, shape)
    target = (target if is_soft or not head.multilabel else (target > 0.5).long()).to(device)
    if ignoring:
        target[torch.rand(target.shape) < 0.3] = target[0] = ignore_index
    options = {"ignore_index": ignore_index, "label_smoothing": 0.2 * smooth}
    if weighted:
        is_binary = head.multilabel or isinstance(head, mh.OneVsRestHead)
        options["pos_weight" if is_binary else "class_weight"] = torch.rand(5, device=device)
    for reduction in ("mean", "sum", "none"):
        given = (target, reduction)
        options["denominator"] = 7 if divided and reduction == "mean" else None
        values = [
            head.loss(features, *given, **options),
            head.loss_from_logits(head(features), *given, **options),
            by_its_task(head).loss(features, *given, **options),
        ]
        assert torch.equal(values[0], values[1])
        near(values[0], values[2], 1e-6)
        factors = torch.rand_like(values[0])
        first, *others = (torch.autograd.grad(value, features, factors)[0] for value in values)
        for other in others:
            near(other, first, 1e-6)


def test_a_plain_step_is_torchs_two_calls_and_one_look_at_the_target():
    head, features, target = mh.SoftmaxHead(64, 10), torch.randn(32, 64), torch.randint(10, (32,))
    with Operators() as ours:
        loss = head.loss(features, target)
    with Operators() as plain:
        expected = functional.cross_entropy(functional.linear(features, head.weight, head.bias), target)
    assert torch.equal(loss, expected)
    assert ours.names == ["aminmax", "_local_scalar_dense", "_local_scalar_dense", *plain.names]


def test_the_logits_are_checked():
    head, target = mh.OneVsOneHead(8, 4), torch.arange(4)
    with pytest.raises(mh.InputError, match=r"\(4, 8\); give this head's 6"):
        head.loss_from_logits(torch.randn(4, 8), target)
    with pytest.raises(mh.InputError, match="target holds 4"):
        head.loss_from_logits(torch.randn(4, 6), target + 1)
    with pytest.raises(TypeError, match="smoothing"):
        head.loss_from_logits(torch.randn(4, 6), target, smoothing=0.1)


def test_a_class_of_weight_zero_cancels_an_infinite_loss():
    logits, weight = torch.tensor([[0.0, 0, -math.inf]] * 2), torch.tensor([1.0, 1, 0])
    near(mh.SoftmaxHead(1, 3).loss_from_logits(logits, torch.tensor([0, 2]), class_weight=weight), math.log(2), 1e-6)


@pytest.mark.parametrize("budget", [None, 100])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("method", ["softmax", "ovr", "multilabel"])
def test_a_soft_target_may_pass_its_bounds_by_rounding(method, dtype, budget):
    head, features = mh.METHODS[method](3, 4, memory_budget=budget), torch.randn(4, 3)
    target = sum([torch.eye(4, dtype=dtype) / 10] * 10)
    assert target.max() > 1
    for given in (target, 1 - target):
        if method == "softmax":
            expected = functional.cross_entropy(head(features), given.float())
        else:
            expected = 4 * functional.binary_cross_entropy_with_logits(head(features), given.float())
        near(head.loss(features, given), expected, 1e-5 if dtype == torch.float32 else 0.02)
    with pytest.raises(mh.InputError, match="target holds 2"):
        head.loss(features, 2 * torch.eye(4))


@pytest.mark.parametrize("budget", [None, 500])
@pytest.mark.parametrize("is_hooked", [False, True])
@pytest.mark.parametrize("method", mh.METHODS)
def test_nan_in_a_row_of_weight_zero_reaches_no_gradient(method, is_hooked, budget, device):
    head, teacher = (mh.METHODS[method](5, 4, device=device, memory_budget=budget) for _ in range(2))
    if is_hooked:
        head.register_forward_hook(lambda module, inputs, scores: scores.tanh())
    features, target = (part.to(device) for part in blobs(20, multilabel=head.multilabel))
    weight = (torch.arange(20, device=device) >= 3).float()
    spoilt = features.masked_fill(weight[:, None] == 0, torch.nan)
    for value_of in (
        lambda rows: head.kl_div(features, teacher, rows, sample_weight=weight),
        lambda rows: head.kl_div(rows, teacher, features, sample_weight=weight),
        lambda rows: head.loss(rows, target, sample_weight=weight),
    ):
        near(*(torch.autograd.grad(value_of(rows), head.weight)[0] for rows in (spoilt, features)), 1e-6)


@pytest.mark.parametrize("budget", [None, 100])
@pytest.mark.parametrize("name", HEADS)
def test_weights_that_are_nan_predict_nothing(name, budget):
    head, features = HEADS[name](5, 4, memory_budget=budget), torch.randn(9, 5)
    head.weight.data[1, 2] = torch.nan
    model = mh.Model(head, "abcd")
    for use in (head.predict, head.predict_proba, lambda x: head.predict_top_k(x, 2), model.predict):
        with pytest.raises(mh.InputError, match="scores hold NaN"):
            use(features)


@pytest.mark.parametrize("budget", [None, 100])
def test_a_row_of_zeros_has_a_finite_gradient_under_a_cosine(budget):
    head = mh.CosineHead(8, 5, dtype=torch.float16, memory_budget=budget)
    features = torch.randn(6, 8).half().index_fill(0, torch.tensor(2), 0).requires_grad_()
    head.weight.data[3] = 0
    head.loss(features, torch.arange(6) % 5).backward()
    assert features.grad.isfinite().all()
    assert head.weight.grad.isfinite().all()
    assert not head(features)[2].any()


@pytest.mark.parametrize("budget", [None, 2**20, 2**16])
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_feature_map_is_scored_as_by_a_convolution(has_bias, budget):
    head = mh.SoftmaxHead(64, 21, has_bias, memory_budget=budget)
    maps, target = torch.randn(3, 64, 48, 50, requires_grad=True), torch.randint(22, (3, 48, 50))
    scores = functional.conv2d(maps, head.weight[..., None, None], head.bias)
    assert head(maps.movedim(1, -1)).is_contiguous()
    near(head(maps.movedim(1, -1)), scores.movedim(1, -1), 1e-5)
    losses = (
        head.loss(maps.movedim(1, -1), target, ignore_index=21),
        functional.cross_entropy(scores, target, ignore_index=21),
    )
    for ours, plain in zip(*(torch.autograd.grad(one, [maps, *head.parameters()]) for one in losses), strict=True):
        near(ours, plain, 1e-6)


def operators_of_a_prediction(head):
    features = torch.randn(1, head.in_features)
    with Operators() as seen:
        head.predict_proba(features)
    return seen.names


@pytest.mark.parametrize("method", ["softmax", "multilabel"])
def test_reading_a_value_that_is_not_set_changes_nothing(method):
    head = mh.METHODS[method](5, 4)
    before = operators_of_a_prediction(head)
    assert (head.temperature, *getattr(head, "thresholds", [0.5])[:1]) == (1, 0.5)
    assert operators_of_a_prediction(head) == before
    assert list(head.state_dict()) == ["weight", "bias"]
    with torch.inference_mode():
        twin = copy.deepcopy(head)
    near(twin.predict_proba(features := torch.randn(2, 5)), head.predict_proba(features), 0)


@pytest.mark.parametrize("is_fitted", [False, True])
def test_an_edited_default_belongs_to_the_weights_that_it_was_made_for(is_fitted):
    head, features, target = mh.MultiLabelHead(5, 2), torch.randn(20, 5), torch.eye(2).repeat(10, 1)
    if is_fitted:
        mh.fit(head, features, target, l2=0.1)
    head.thresholds[0] = 0.8
    head.loss(features, target).backward()
    torch.optim.Adam(head.parameters(), fused=True).step()
    with pytest.raises(mh.InputError, match="weights have changed"):
        head.predict(features)


def test_no_edit_of_a_default_is_lost():
    head, features = mh.MultiLabelHead(5, 2), torch.randn(50, 5)
    thresholds = head.thresholds
    head.temperature = 2.0
    for value in (0.5, 0.0, 0.5, 1.0):
        thresholds.numpy()[0] = value
        assert torch.equal(head.predict(features)[:, 0], (head(features)[:, 0] / 2).sigmoid() > value)


def test_an_edited_default_survives_a_copy_and_a_cast():
    head = mh.MultiLabelHead(5, 2)
    head.thresholds[0] = 0.0
    for other in (copy.deepcopy(head), copy.deepcopy(head).double(), head):
        assert other.predict(torch.randn(50, 5))[:, 0].all()
        near(other.state_dict()["thresholds"], [0, 0.5], 0)


def calibrated_and_used():
    head = mh.SoftmaxHead(50, 40)
    head.temperature = 2.0
    assert "bitwise_xor_" in operators_of_a_prediction(head)
    head.loss(torch.randn(9, 50), torch.arange(9)).backward()
    return head


def test_the_weights_are_hashed_once():
    head, frozen = calibrated_and_used(), calibrated_and_used().requires_grad_(False)
    assert "bitwise_xor_" not in operators_of_a_prediction(head)
    frozen.zero_grad()
    torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()
    assert "bitwise_xor_" not in operators_of_a_prediction(frozen)
    head.temperature.mul_(2)
    features = torch.randn(3, 50)
    near(head.predict_proba(features), (head(features) / 4).softmax(-1), 1e-6)


class StepsOneEntry(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        self.param_groups[0]["params"][0].data[3, 7] += 1


def fused_step_of_one_entry(kind):
    def change(head):
        head.weight.grad.zero_()[3, 7] = 1
        kind([head.weight], lr=0.1, weight_decay=0, fused=True).step()

    return change


def replace_twice(head):
    for _ in range(2):  # the second can have the first one's address
        head.weight.data = head.weight.data.index_put((torch.tensor(3), torch.tensor(7)), torch.tensor(5.0))


LATER_CHANGES = {
    **{kind.__name__: fused_step_of_one_entry(kind) for kind in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)},
    "an optimiser of one's own": lambda head: StepsOneEntry(head.parameters()).step(),
    "one entry": lambda head: head.weight.detach()[3, 7].add_(1),
    "in inference mode": torch.inference_mode()(lambda head: head.weight[3, 7].add_(1)),
    "a moving average": lambda head: head.weight.data.lerp_(torch.randn(40, 50), 0.001),
    "new data": replace_twice,
    "a new bias": lambda head: setattr(head, "bias", torch.nn.Parameter(head.bias + 1)),
    "fewer classes": lambda head: [setattr(one, "data", one.data[:3]) for one in head.parameters()],
    "a buffer": lambda head: head.register_buffer("mask", torch.ones(1)),
}


@pytest.mark.parametrize("change", LATER_CHANGES)
def test_a_change_after_a_prediction_voids_what_was_fitted(change):
    head = calibrated_and_used()
    LATER_CHANGES[change](head)
    for _ in range(2):
        with pytest.raises(mh.InputError, match="weights have changed"):
            head.predict(torch.randn(1, 50))


def test_a_compiled_optimiser_voids_it_too_and_compiles_once():
    head, graphs = calibrated_and_used(), []
    optimizer = torch.optim.SGD(head.parameters(), 0.1)
    torch.compiler.reset()
    step = torch.compile(lambda: optimizer.step(), backend=lambda graph, inputs: graphs.append(graph) or graph)
    for _ in range(3):
        step()
        with pytest.raises(mh.InputError, match="weights have changed"):
            head.predict(torch.randn(1, 50))
        head.temperature = 2.0
        head.predict(torch.randn(1, 50))
    assert len(graphs) == 1


def test_a_head_that_was_made_in_inference_mode_predicts():
    with torch.inference_mode():
        head, features = mh.SoftmaxHead(5, 4), torch.randn(3, 5)
        head.temperature = 2.0
        for _ in range(2):
            near(head.predict_proba(features), (head(features) / 2).softmax(-1), 1e-6)
        head.weight[3, 1] += 1
        with pytest.raises(mh.InputError, match="weights have changed"):
            head.predict(features)


def test_a_moving_average_of_a_transposed_weight_is_noticed():
    head, features = mh.SoftmaxHead(8, 4), torch.randn(1, 8)
    head.weight = torch.nn.Parameter(torch.randn(8, 4).T)
    head.temperature = 2.0
    head.predict(features)
    head.weight.data.mul_(0.99)
    with pytest.raises(mh.InputError, match="weights have changed"):
        head.predict(features)


@pytest.mark.parametrize("options", [{}, {"pos_weight": torch.full((20_000,), 3.0)}])
@pytest.mark.parametrize("bias", [-14.0, -17.0])
def test_many_sure_negatives_add_up_to_their_exact_loss(bias, options):
    head, features = mh.MultiLabelHead(8, 20_000), 0.1 * torch.randn(4, 8)
    torch.nn.init.constant_(head.bias, bias)
    exact = head(features).double().exp().log1p().sum(1).mean()
    assert head.loss(features, torch.zeros(4, 20_000), **options).item() == pytest.approx(exact.item(), rel=1e-5)


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
@pytest.mark.parametrize("method", ["softmax", "ovr", "multilabel"])
def test_the_logits_of_an_ignored_row_do_not_count(method, fault):
    head, logits = mh.METHODS[method](5, 3), torch.randn(4, 3)
    target = torch.eye(4, 3) if head.multilabel else torch.tensor([0, 1, 2, 0])
    logits[0], target[0] = fault, -100
    loss = head.loss_from_logits(logits.requires_grad_(), target)
    near(loss, head.loss_from_logits(logits[1:], target[1:]), 1e-6)
    assert torch.autograd.grad(loss, logits)[0].isfinite().all()


@pytest.mark.filterwarnings("ignore")
def test_a_trace_keeps_pins_and_breaks_ties_as_eager_mode_does():
    head, features = mh.SoftmaxHead(8, 6), torch.randn(40, 8)
    mh.fit(head.requires_grad_(False), features, torch.arange(40) % 4, l2=0.1)
    traced = torch.jit.trace(lambda rows: head.predict_proba(rows), features)
    near(traced(features), head.predict_proba(features), 1e-7)
    assert not traced(features)[:, 4:].any()
    wide = mh.SoftmaxHead(8, 40, bias=False).requires_grad_(False)
    traced = torch.jit.trace(lambda rows: wide.predict_top_k(rows, 3).indices, features[:1])
    assert traced(torch.zeros(1, 8)).tolist() == [[0, 1, 2]]


def test_the_best_of_a_wide_row_compile_with_symbolic_sizes():
    torch.compiler.reset()
    best = torch.compile(lambda z, k: mh.sample(z, top_k=k), fullgraph=True, dynamic=True, backend="eager")
    for width, k in ((9000, 20), (12_000, 40)):
        logits = torch.randn(2, width)
        assert (best(logits, k)[:, None] == logits.topk(k).indices).any(1).all()


@pytest.mark.parametrize("budget", [None, 2**19])
def test_a_flop_counter_sees_the_products(budget):
    head = mh.SoftmaxHead(256, 400, memory_budget=budget)
    features = torch.randn(256, 256, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        head.loss(features, torch.arange(256)).backward()
    assert counter.get_total_flops() >= 3 * 2 * 256 * 256 * 400
