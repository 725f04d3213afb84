"""What every built-in head must do."""

import copy

import pytest
import torch
from helpers import ROOT, blobs, near, needs_whole_install

import manyheads as mh
from manyheads.heads import HEADS


@pytest.fixture(params=HEADS)
def make(request):
    return HEADS[request.param]


def test_each_config_builds_its_head_with_the_constructors_defaults():
    needs_whole_install()
    from hydra.utils import instantiate
    from omegaconf import OmegaConf

    configs = {path.stem: OmegaConf.load(path) for path in (ROOT / "conf" / "method").glob("*.yaml")}
    built = {name: repr(instantiate(config.get("method", config), 5, 4)) for name, config in configs.items()}
    assert built == {name: repr(kind(5, 4)) for name, kind in HEADS.items()}


def has_exact_fit(head):
    return type(head) in mh.METHODS.values()


def fitted(make):
    head = make(5, 4)
    features, target = blobs(multilabel=head.multilabel)
    if has_exact_fit(head):
        mh.fit(head, features, target, l2=1e-2)
    mh.calibrate(head, features, target)
    (mh.tune_thresholds if head.multilabel else mh.conformalize)(head, features, target)
    return head, features, target


@pytest.mark.parametrize("leading", [(), (0,), (7,), (2, 3)])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_any_leading_dimensions_dtype_and_device(make, leading, dtype, device):
    head = make(5, 4, device=device, dtype=dtype)
    features = torch.randn(*leading, 5, device=device, dtype=dtype)
    assert head(features).shape == (*leading, len(head.weight))
    assert head(features).dtype == dtype
    assert head.predict_proba(features).shape == (*leading, 4)
    predicted = head.predict(features)
    assert predicted.shape == leading + (4,) * head.multilabel
    assert head.loss(features, predicted, reduction="none").shape == leading
    head.loss(features, predicted).backward()
    assert head.weight.grad.isfinite().all()


def test_scores_are_those_of_a_linear_layer_that_it_can_share(make):
    linear = torch.nn.Linear(5, len(make(5, 4).weight), make(5, 4).bias is not None)
    head, features = type(make(5, 4)).from_linear(linear), torch.randn(9, 5)
    assert head.weight is linear.weight
    assert head.bias is linear.bias
    assert (head.num_classes, float(head.temperature)) == (4, 1)
    like = make(5, 4)
    like.load_state_dict(linear.state_dict())
    near(head(features), linear(features) if has_exact_fit(head) else like(features), 0)


@pytest.mark.parametrize("scale", [1, 1e4, 1e30])
def test_probabilities_are_probabilities(make, scale):
    head = make(5, 4)
    probs = head.predict_proba(scale * torch.randn(50, 5))
    assert ((probs >= 0) & (probs <= 1)).all()
    if not head.multilabel:
        near(probs.sum(-1), torch.ones(50), 1e-5)


def test_a_row_does_not_depend_on_its_neighbours_or_on_the_budget(make):
    head, features, _ = fitted(make)
    beside = torch.cat([features, torch.full((1, 5), 1e6)])
    near(head.predict_proba(beside)[:1], head.predict_proba(features[:1]), 1e-6)
    whole = head.predict_proba(features), head.predict(features), *head.predict_top_k(features, 2)
    head.memory_budget = 2000
    blocked = head.predict_proba(features), head.predict(features), *head.predict_top_k(features, 2)
    for one, other in zip(whole, blocked, strict=True):
        near(one, other, 1e-6)
    near(whole[2], whole[0].topk(2).values, 1e-6)


def test_the_fit_zeroes_the_gradient_of_the_heads_own_loss(make, device):
    head = make(5, 4, dtype=torch.float64, device=device)
    features, target = blobs(multilabel=head.multilabel)
    if not has_exact_fit(head):
        with pytest.raises(mh.InputError, match="gradient steps"):
            mh.fit(head, features, target)
        return
    weights = {"pos_weight" if head.multilabel else "class_weight": torch.tensor([1, 2, 0.5, 3])}
    options = weights | {"sample_weight": torch.rand(200), "label_smoothing": 0.1}
    result = mh.fit(head, features, target, l2=1e-2, tol=1e-14, **options)
    objective = head.loss(features.to(device), target, **options) + 1e-2 / 2 * head.weight.square().sum()
    objective.backward()
    assert result.objective == pytest.approx(objective.item(), rel=1e-6)
    assert max(head.weight.grad.abs().max(), head.bias.grad.abs().max()) < 1e-6


def test_what_was_fitted_survives_copies_casts_and_saving(make, tmp_path):
    head, features, _ = fitted(make)
    blank = make(5, 4)
    blank.load_state_dict(head.state_dict())
    mh.Model(head, list("abcd")).save(tmp_path / "model")
    half = copy.deepcopy(head).to(torch.bfloat16)
    for other in (blank, half, copy.deepcopy(head).half(), mh.load(tmp_path / "model").head):
        for name, buffer in head.named_buffers():
            torch.testing.assert_close(other.get_buffer(name), buffer, rtol=0, atol=0, equal_nan=True)
    near(half.predict_proba(features), head.predict_proba(features), 0.05)
    if not head.multilabel:
        assert (half.predict_set(features) == head.predict_set(features)).float().mean() > 0.97


def test_it_builds_on_the_meta_device(make):
    head = make(5, 4, device="meta")
    features = torch.empty(3, 5, device="meta")
    assert head.loss(features, head.predict(features)).is_meta
    head.to_empty(device="cpu").reset_parameters()
    assert head.predict_proba(torch.randn(3, 5)).isfinite().all()


class Predictions(torch.nn.Module):
    def __init__(self, head):
        super().__init__()
        self.head = head

    def forward(self, features):
        head = self.head
        sets = () if head.multilabel else (head.predict_set(features),)
        return (
            head(features),
            head.predict(features),
            head.predict_proba(features),
            *head.predict_top_k(features, 2),
            *sets,
        )


@pytest.mark.parametrize("how", ["compile", "export"])
def test_predictions_trace_whole_with_a_dynamic_batch(make, how):
    head, features, _ = fitted(make)
    module = Predictions(head)
    torch.compiler.reset()
    if how == "compile":
        traced = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    else:
        traced = torch.export.export(module, (features[:5],), dynamic_shapes=[{0: torch.export.Dim("rows")}]).module()
    for rows in (7, 30):
        for one, other in zip(traced(features[:rows]), module(features[:rows]), strict=True):
            near(one, other, 1e-5)


@pytest.mark.parametrize("budget", [None, 1000])
def test_a_compiled_model_trains_through_the_loss(make, budget):
    model = torch.nn.Sequential(torch.nn.Linear(5, 6), head := make(6, 4, memory_budget=budget))
    features, target = blobs(multilabel=head.multilabel)

    def loss(features, target):
        return head.loss(model[0](features).relu(), target)

    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=budget is None, backend="aot_eager")
    gradients = (torch.autograd.grad(one(features, target), list(model.parameters())) for one in (loss, compiled))
    for eager, traced in zip(*gradients, strict=True):
        near(traced, eager, 1e-5)


def test_bad_input_is_named(make):
    head = make(5, 4)
    features, target = blobs(multilabel=head.multilabel)
    with pytest.raises(mh.InputError, match=r"\(200, 3\).* reads 5"):
        head(features[:, :3])
    with pytest.raises(mh.InputError, match=r"target has shape \(199"):
        head.loss(features, target[1:])
    for wrong in (7, -1):
        with pytest.raises(mh.InputError, match=f"target holds {wrong}"):
            head.loss(features, torch.full_like(target, wrong, dtype=torch.long))
    with pytest.raises(mh.InputError, match="sample_weight holds -1"):
        head.loss(features, target, sample_weight=-torch.ones(200))
    with pytest.raises(TypeError, match="smoothing"):
        head.loss(features, target, smoothing=0.1)
    features[17, 2] = torch.nan
    for use in (
        head.predict,
        head.predict_proba,
        *[lambda x: mh.fit(head, x, target)] * has_exact_fit(head),
        lambda x: mh.calibrate(head, x, target),
    ):
        with pytest.raises(mh.InputError, match=r"row 17, column 2 .* is nan"):
            use(features)
