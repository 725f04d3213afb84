"""What is fitted after the weights is applied to those weights, and to no others."""

import copy
import io
import json

import pytest
import safetensors.torch
import torch
from helpers import ROOT, blobs, near, refusal
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.nn.utils import prune

import manyheads as mh
from manyheads.export import export_onnx
from manyheads.training import ClassifierModule

FORMAT_1 = ROOT / "tests" / "fixtures" / "format1" / "state"
STALE = "weights have changed"
FEATURES = blobs(20, seed=3)[0]


def fitted(method="softmax"):
    head = mh.METHODS[method](5, 4)
    mh.fit(head, *blobs(multilabel=head.multilabel), l2=0.05)
    mh.calibrate(head, *blobs(multilabel=head.multilabel, seed=1))
    mh.set_priors(head, [0.1, 0.2, 0.3, 0.4])
    (mh.tune_thresholds if head.multilabel else mh.conformalize)(head, *blobs(multilabel=head.multilabel, seed=2))
    return head


def tiny_step(head):
    head.loss(*blobs(multilabel=head.multilabel, seed=4)).backward()
    torch.optim.SGD(head.parameters(), 1e-5).step()


CHANGES = {
    "a tiny step": tiny_step,
    "one row": lambda head: head.weight.data[0].add_(3),
    "negated": lambda head: head.weight.data.neg_(),
    "through NumPy": lambda head: head.bias.detach().numpy().fill(0),
    "rows swapped": lambda head: setattr(head.weight, "data", head.weight.data.flip(0)),
    "columns swapped": lambda head: setattr(head.weight, "data", head.weight.data.flip(1)),
    "replaced": lambda head: setattr(head, "weight", torch.nn.Parameter(2 * head.weight)),
    "no bias": lambda head: setattr(head, "bias", None),
    "pruned": lambda head: prune.l1_unstructured(head, "weight", 1),
    "in half precision": lambda head: head.bfloat16().weight.data[0, 0].mul_(1.02),
}


@pytest.mark.parametrize("method", mh.METHODS)
@pytest.mark.parametrize("change", CHANGES)
def test_no_prediction_applies_what_was_fitted_to_other_weights(change, method):
    head = fitted(method)
    CHANGES[change](head)
    model = mh.Model(head, "abcd")
    uses = [head.predict, head.predict_proba, model.predict, model.predict_proba, model.predict_set]
    uses += [lambda x: head.predict_top_k(x, 2), lambda x: head.log_probabilities(head(x))]
    for use in (*uses, lambda x: mh.estimate_priors(head, x)):
        with pytest.raises(mh.InputError, match=STALE):
            use(FEATURES)
    assert head.priors.isnan().all()
    head.forget_fitted()
    near(head.predict_proba(FEATURES), mh.METHODS[method](5, 4).log_probabilities(head(FEATURES)).exp(), 1e-6)


def test_one_bit_of_a_large_head_is_seen_and_can_be_put_back():
    head = mh.SoftmaxHead(64, 5000)
    head.temperature = 2.0
    features, bits = torch.randn(2, 64), head.weight.data.view(torch.int32).view(-1)
    for place, bit in zip(torch.randint(len(bits), (31,)), range(31), strict=True):
        bits[place] ^= 1 << bit
        with pytest.raises(mh.InputError, match=STALE):
            head.predict(features)
        bits[place] ^= 1 << bit
    near(head.predict_proba(features), (head(features) / 2).softmax(-1), 1e-6)


def loaded(head, state, **options):
    blank = type(head)(5, 4, **options)
    blank.load_state_dict(state, assign="device" in options)
    return blank


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def cast_by_hand(head):
    head.weight.data = head.weight.data.half()
    head.bias.data = head.bias.data.half()
    return head


NO_CHANGES = {
    "copy": copy.deepcopy,
    "float64": lambda head: head.double(),
    "there and back": lambda head: head.half().bfloat16().half().float(),
    "by hand": cast_by_hand,
    "file": lambda head: loaded(head, through_a_file(head.state_dict())),
    "into bfloat16": lambda head: loaded(head, head.state_dict(), dtype=torch.bfloat16),
    "onto meta": lambda head: loaded(head, head.state_dict(), device="meta"),
    "a cast state": lambda head: loaded(head, {name: value.bfloat16() for name, value in head.state_dict().items()}),
}


@pytest.mark.parametrize("method", ["softmax", "multilabel"])
@pytest.mark.parametrize("route", NO_CHANGES)
def test_a_copy_or_a_cast_is_no_change(route, method):
    head = fitted(method)
    temperature, probs = float(head.temperature), head.predict_proba(FEATURES)
    other = NO_CHANGES[route](head)
    assert float(other.temperature) == pytest.approx(temperature, rel=4e-3 if route == "a cast state" else 0)
    near(other.predict_proba(FEATURES), probs, 0.03)
    assert (other.predict if other.multilabel else other.predict_set)(FEATURES).any()


def test_copies_and_casts_do_not_revive_what_is_stale():
    head = fitted()
    head.weight.data[0] += 1
    for route in NO_CHANGES.values():
        with pytest.raises(mh.InputError, match=STALE):
            route(copy.deepcopy(head)).predict(FEATURES)


def test_other_weights_that_are_loaded_bring_their_own_state():
    head, linear = fitted(), torch.nn.Linear(5, 4)
    torch.nn.Sequential(head).load_state_dict({}, strict=False)
    assert head.temperature != 1
    head.load_state_dict(linear.state_dict())
    near(head.predict_proba(FEATURES), linear(FEATURES).softmax(-1), 1e-6)


def test_the_training_priors_travel_with_the_weights_and_stop_nothing(tmp_path):
    head = mh.SoftmaxHead(5, 4)
    mh.fit(head, *blobs(), l2=0.1)
    mh.Model(head, "abcd").save(tmp_path / "model")
    for other in (loaded(head, through_a_file(head.state_dict())), mh.load(tmp_path / "model").head):
        near(other.priors, [0.25] * 4, 0)
    head.weight.data *= 2
    near(head.predict_proba(FEATURES), head(FEATURES).softmax(-1), 1e-6)
    with pytest.raises(mh.InputError, match="trained_on"):
        mh.set_priors(head, [1, 2, 3, 4])


def test_a_step_can_be_repeated_after_training_but_not_built_on_a_stale_one():
    head, rows = mh.SoftmaxHead(5, 4), blobs()
    for step in (mh.conformalize, mh.conformalize, mh.calibrate, mh.calibrate):
        tiny_step(head)
        step(head, *rows)
        head.predict(FEATURES)
    tiny_step(head)
    with pytest.raises(mh.InputError, match=STALE):
        mh.conformalize(head, *rows)


def test_values_set_by_hand():
    head = mh.MultiLabelHead(5, 4)
    near(head.thresholds, [0.5] * 4, 0)
    tiny_step(head)
    head.thresholds[0] = 0.8
    head.temperature = 2.0
    near(head.predict(FEATURES), (head(FEATURES) / 2).sigmoid() > torch.tensor([0.8, 0.5, 0.5, 0.5]), 0)
    near(loaded(head, head.state_dict()).thresholds, [0.8, 0.5, 0.5, 0.5], 1e-7)
    tiny_step(head)
    with pytest.raises(mh.InputError, match=STALE):
        head.predict(FEATURES)


def test_values_set_in_inference_mode_can_be_edited():
    head = mh.MultiLabelHead(5, 4)
    with torch.inference_mode():
        mh.tune_thresholds(head, *blobs(multilabel=True))
    head.thresholds[0] = 0
    assert head.predict(FEATURES)[:, 0].all()


@pytest.mark.parametrize(
    ("method", "name", "value", "words"),
    [
        ("softmax", "temperature", 0, "temperature holds 0; give a finite number above 0"),
        ("softmax", "temperature", -1, "holds -1"),
        ("softmax", "temperature", torch.nan, "holds nan"),
        ("softmax", "temperature", [1, 2], r"shape \(2,\)"),
        ("softmax", "temperature", torch.nn.Parameter(torch.ones(())), "another name"),
        ("softmax", "priors", [0.25] * 4, "set_priors"),
        ("softmax", "thresholds", 0.2, "has no thresholds"),
        ("multilabel", "thresholds", 20, "thresholds holds 20"),
    ],
)
def test_values_with_no_meaning_are_refused(method, name, value, words):
    head = fitted(method)
    before = head.predict_proba(FEATURES)
    with pytest.raises(mh.InputError, match=words):
        setattr(head, name, value)
    near(head.predict_proba(FEATURES), before, 0)


def test_an_edit_in_place_is_checked_too():
    head = mh.SoftmaxHead(5, 4)
    head.temperature.zero_()
    with pytest.raises(mh.InputError, match="temperature is out of range"):
        head.predict_proba(FEATURES)


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt, mh.ConvergenceWarning])
@pytest.mark.filterwarnings("error::manyheads.ConvergenceWarning")
def test_a_fit_that_raises_leaves_the_head_as_it_was(error):
    def progress(_):
        if error is not mh.ConvergenceWarning:
            raise error

    head = fitted()
    before = copy.deepcopy(head.state_dict())
    with pytest.raises(error):
        mh.fit(head, *blobs(seed=5), l2=1e-6, max_iterations=1, progress=progress)
    torch.testing.assert_close(head.state_dict(), before, rtol=0, atol=0)


def test_fitting_and_looking_add_no_buffers():
    """DDP and weight averaging pair buffers by position."""
    model = torch.nn.Sequential(fitted("multilabel"), torch.nn.BatchNorm1d(4))
    assert model[0].temperature != 1
    assert [name for name, _ in model.named_buffers()] == [f"1.{name}" for name, _ in model[1].named_buffers()]


def test_distributed_checkpoints_find_every_key():
    model = torch.nn.Sequential(fitted())
    assert get_model_state_dict(model).keys() == model.state_dict().keys()


def test_a_head_is_calibrated_through_a_wrapper():
    head = mh.SoftmaxHead(5, 4)
    temperature = mh.calibrate(torch.compile(head, backend="eager"), *blobs())
    assert temperature == pytest.approx(mh.calibrate(copy.deepcopy(head), *blobs()))
    near(head.predict_proba(FEATURES), (head(FEATURES) / temperature).softmax(-1), 1e-6)


class Probabilities(torch.nn.Sequential):
    def forward(self, features):
        return self[0].predict_proba(features)


@pytest.mark.parametrize("how", ["compile", "export"])
def test_a_traced_graph_refuses_too(how):
    module = Probabilities(fitted())
    module[0].weight.data[0] += 3
    torch.compiler.reset()
    if how == "compile":
        traced = torch.compile(module, fullgraph=True, backend="aot_eager")
    else:
        traced = torch.export.export(module, (FEATURES,)).module()
    with pytest.raises(RuntimeError, match=STALE):
        traced(FEATURES)


def test_an_onnx_export_of_ones_own_says_that_it_cannot_check():
    pytest.importorskip("onnxscript")
    with pytest.warns(UserWarning, match="cannot check"):
        torch.onnx.export(Probabilities(fitted()).eval(), (FEATURES,), verbose=False)


@pytest.mark.parametrize("change", ["weights", "temperature", "format 1"])
def test_the_commands_refuse_stale_sets(change, in_tmp):
    head, folder = fitted(), FORMAT_1 / "changed" if change == "format 1" else "model"
    (head.weight.data if change == "weights" else head.temperature).mul_(2)
    mh.Model(head, "abcd").save("model")
    safetensors.torch.save_file({"features": FEATURES}, "rows.safetensors")
    assert "changed since" in refusal("predict", f"model={folder}", "input=rows.safetensors", "output=out.csv")
    assert "changed since" in refusal("export", f"model={folder}", "output=out.onnx")
    assert sorted(path.name for path in in_tmp.iterdir()) == ["model", "rows.safetensors"]


def test_an_export_leaves_the_modes_alone(tmp_path):
    pytest.importorskip("onnxruntime")
    model = mh.Model(fitted(), "abcd")
    export_onnx(model, tmp_path / "model.onnx")
    assert model.head.training


def assert_answers_as_in_format_1(name, head, backbone=None):
    expected = json.loads((FORMAT_1 / "expected.json").read_text())
    features, answers = torch.tensor(expected["rows"]), expected[name]
    features = backbone(features) if backbone else features
    near(head.predict_proba(features), answers["probabilities"], 1e-6)
    assert head.predict(features).tolist() == answers["predictions"]
    assert float(head.temperature) == answers["temperature"]
    if "sets" in answers:
        assert head.predict_set(features).tolist() == answers["sets"]


@pytest.mark.parametrize("stage", ["fresh", "fitted"])
@pytest.mark.parametrize("method", mh.METHODS)
def test_state_dicts_of_format_1(method, stage):
    name, head = f"{method}-{stage}", mh.METHODS[method](5, 4)
    saved = safetensors.torch.load_file(FORMAT_1 / "heads.safetensors")
    torch.nn.ModuleDict({name: head}).load_state_dict({key: saved[key] for key in saved if key.startswith(name)})
    assert_answers_as_in_format_1(name, head)
    tiny_step(head)
    if stage == "fresh":
        assert list(head.state_dict()) == ["weight", "bias"]
    else:
        with pytest.raises(mh.InputError, match=STALE):
            head.predict(FEATURES)


@pytest.mark.parametrize("name", ["trained", "calibrated"])
def test_checkpoints_of_format_1(name):
    parts = {"head": mh.SoftmaxHead(6, 4), "backbone": torch.nn.Linear(5, 6)}
    module = ClassifierModule.load_from_checkpoint(FORMAT_1 / f"{name}.ckpt", weights_only=True, **parts)
    assert_answers_as_in_format_1(name, module.head, module.backbone)


def test_a_model_of_format_1_with_a_stale_cut_off_answers_as_it_did():
    expected, model = json.loads((FORMAT_1 / "expected.json").read_text()), mh.load(FORMAT_1 / "changed")
    near(model.predict_proba(expected["rows"]), expected["changed"]["probabilities"], 1e-6)
    with pytest.raises(mh.InputError, match="changed since"):
        model.predict_set(expected["rows"])
