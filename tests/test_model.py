import itertools
import json
import shutil
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import ROOT, blobs, churn, near, plants, shell

import manyheads as mh
from manyheads.backbones import CNN, MLP
from manyheads.export import export_onnx
from manyheads.model.files import FORMAT_VERSION
from manyheads.preprocessing.inputs import ArrayInputs, PixelInputs

FIXTURES = ROOT / "tests" / "fixtures"


@pytest.mark.filterwarnings("ignore:.*far outside the training range")  # one row is, to test the saved bounds
@pytest.mark.parametrize(
    ("version", "kind"),
    [
        *itertools.product(range(1, FORMAT_VERSION + 1), ["table", "labels", "pixels", "tokens"]),
        (2, "words"),
        (2, "text_encoder"),
        (3, "text_encoder"),
        (3, "standardised"),
    ],
)
def test_models_of_every_released_format_open_whole(version, kind):
    """expected.json holds what each model answered when it was saved. It is never to be made again."""
    folder = FIXTURES / f"format{version}"
    expected, model = json.loads((folder / "expected.json").read_text())[kind], mh.load(folder / kind)
    near(model.predict_proba(expected["rows"]), expected["probabilities"], 1e-5)
    assert list(model.predict(expected["rows"])) == expected["predictions"]
    if "sets" in expected:
        assert model.predict_set(expected["rows"]) == expected["sets"]


def test_format_2_keeps_the_cuts_and_the_profile_of_training():
    folder = FIXTURES / "format2"
    expected, model = json.loads((folder / "expected.json").read_text())["two_classes"], mh.load(folder / "two_classes")
    near(model.predict_proba(expected["rows"]), expected["probabilities"], 1e-5)
    assert (model.positive, model.threshold) == ("stays", expected["threshold"])
    assert model.predict(expected["rows"]).tolist() == expected["predictions"]
    assert model.predict_unsure(expected["rows"]).tolist() == expected["unsure"]
    with pytest.warns(mh.DataWarning, match="'plan' has drifted"):
        mh.evaluate(model, churn().assign(plan="yearly"))


def test_a_table_model_reads_frames_in_any_order_and_arrays_in_its_own():
    model, frame = mh.load(FIXTURES / "format1" / "table"), plants()
    expected = model.predict_proba(frame)
    near(model.predict_proba(frame.iloc[:, ::-1].rename(columns=str.upper).astype("string")), expected, 1e-6)
    near(model.predict_proba(frame[model.inputs.names].to_numpy()), expected, 1e-6)
    near(model.predict_proba(frame.set_index("sown")), expected, 1e-6)
    near(model.predict_proba(frame.iloc[3]), expected[3:4], 1e-6)
    assert model.predict_proba(frame[:0]).shape == (0, 3)
    with pytest.raises(mh.InputError, match="no column 'seeds', 'soil'"):
        model.predict(frame.drop(columns=["seeds", "soil"]))


def test_each_probability_column_carries_its_own_name(tmp_path):
    features, target = blobs(classes=2, distance=5)
    mh.fit(head := mh.SoftmaxHead(5, 2), features, target)
    mh.Model(head, ["zebra", "ant"]).save(tmp_path / "model")
    model = mh.load(tmp_path / "model")
    assert (model.classes, list(model.predict(features[:2].numpy()))) == (["zebra", "ant"],) * 2
    near(model.predict_proba(features), head.predict_proba(features), 0)
    with pytest.raises(mh.InputError, match="exists already"):
        model.save(tmp_path / "model")


def edit(**changes):
    return lambda content: json.dumps(json.loads(content) | changes).encode()


@pytest.mark.parametrize(
    ("file", "damage", "words"),
    [
        ("weights.safetensors", lambda content: content[:-1] + bytes([content[-1] ^ 1]), "damaged .*checksum"),
        ("model.json", lambda content: content[:99], "damaged"),
        ("model.json", lambda content: b"[]", "damaged"),
        ("model.json", edit(classes=["a"]), "damaged"),
        ("model.json", edit(inputs={"kind": "table", "columns": []}), "damaged"),
        ("model.json", edit(head={"in_features": 10**12, "num_classes": 3}), "damaged"),
        ("model.json", edit(format_version=99), "format 99.* Upgrade"),
        ("model.json", edit(method="antigravity.Head"), "not built in"),
    ],
)
def test_a_damaged_model_is_refused(tmp_path, file, damage, words):
    folder = shutil.copytree(FIXTURES / "format1" / "table", tmp_path / "model")
    (folder / file).write_bytes(damage((folder / file).read_bytes()))
    with pytest.raises(mh.InputError, match=words):
        mh.load(folder)
    assert "antigravity" not in sys.modules


def test_the_caller_passes_in_what_is_not_built_in(tmp_path):
    class Own(mh.SoftmaxHead):
        pass

    model, features = mh.Model(Own(3, 2), "ab", backbone=torch.nn.Linear(5, 3)), torch.randn(4, 5)
    model.save(tmp_path / "model")
    with pytest.raises(mh.InputError, match="backbone="):
        mh.load(tmp_path / "model", head=Own)
    near(
        mh.load(tmp_path / "model", head=Own, backbone=torch.nn.Linear(5, 3)).predict_proba(features),
        model.predict_proba(features),
        0,
    )


@pytest.mark.parametrize("kind", [*mh.METHODS, "cnn", "tokens"])
def test_onnxruntime_agrees_on_extreme_inputs_too(kind, tmp_path):
    if kind == "cnn":
        backbone = CNN([8, 8], [2, 3], 4)
        model, features = (
            mh.Model(mh.SoftmaxHead(4, 3), "abc", backbone=backbone, inputs=PixelInputs([8, 8])),
            torch.rand(9, 64),
        )
    elif kind == "tokens":
        model, features = mh.load(FIXTURES / "format1" / "tokens"), torch.randint(50, (9, 3))
    else:
        head = mh.METHODS[kind](5, 4)
        features, target = blobs(multilabel=head.multilabel)
        mh.fit(head, features, target, l2=0.01)
        mh.calibrate(head, features, target)
        mh.set_priors(head, [0.1, 0.2, 0.3, 0.4])
        (mh.tune_thresholds if head.multilabel else mh.conformalize)(head, features, target)
        model, features = mh.Model(head, "abcd"), torch.cat([features * scale for scale in (1, 100, 1e4, 1e20, 0)])
    names = export_onnx(model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    outputs = dict(zip(names, session.run(None, {"features": features.numpy()}), strict=True))
    encoded = model.inputs.encode(features)
    assert np.array_equal(outputs["prediction"], model.read(encoded, model.head.predictor().decide))
    near(outputs["probabilities"], model.predict_proba(features), 1e-4)
    if kind in ("softmax", "ovr", "ovo"):
        assert np.array_equal(outputs["prediction_set"], model.read(encoded, model.head.predictor().sets))
    assert b".py" not in (tmp_path / "model.onnx").read_bytes()
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == model.classes


def test_the_library_loads_no_framework():
    code = "import sys, manyheads as mh; mh.fit(mh.SoftmaxHead(1, 2), [[0.], [1.]], [0, 1], l2=1); print(*sys.modules)"
    assert not {"lightning", "torchmetrics", "hydra", "pandas", "sklearn"} & set(
        shell(sys.executable, "-c", code).split()
    )


def test_your_own_backbone_gets_its_rows_in_their_shape():
    backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 4), torch.nn.Flatten(), torch.nn.Dropout())
    model, images = mh.Model(mh.SoftmaxHead(2, 2), "ab", backbone=backbone), torch.randn(5, 3, 4, 4)
    probs = model.predict_proba(images.double().numpy())
    assert backbone.training
    near(probs, model.eval()(images).softmax(-1), 1e-6)


def test_each_module_keeps_its_mode():
    backbone = torch.nn.Sequential(torch.nn.BatchNorm1d(5), torch.nn.BatchNorm1d(5).eval())
    model, features = mh.Model(mh.SoftmaxHead(5, 2), "ab", backbone=backbone), torch.randn(9, 5)
    model.predict(features)
    assert [module.training for module in (model, *backbone)] == [True, True, False]
    assert backbone[0].num_batches_tracked == 0


def tied_model():
    embedding, head = torch.nn.EmbeddingBag(6, 3), mh.SoftmaxHead(3, 6, bias=False)
    head.weight = embedding.weight
    head.temperature = 2.0
    return mh.Model(head, "abcdef", backbone=embedding)


def test_tied_weights_stay_tied(tmp_path):
    model, tokens = tied_model(), torch.randint(6, (4, 2))
    model.save(tmp_path / "model")
    opened = mh.load(tmp_path / "model", backbone=torch.nn.EmbeddingBag(6, 3))
    assert opened.head.weight is opened.backbone.weight
    near(opened.predict_proba(tokens), model.predict_proba(tokens), 0)


class Doubled(ArrayInputs):
    def encode(self, rows):
        return super().encode(2 * rows)


class Scaled(mh.SoftmaxHead):
    def __init__(self, *args, scale=1.0, **options):
        super().__init__(*args, **options)
        self.scale = scale

    def forward(self, features):
        return self.scale * super().forward(features)


def hooked(module):
    module.register_forward_hook(lambda module, inputs, output: output.clamp(max=100))
    return module


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        (lambda: {"inputs": Doubled(3)}, "Doubled is not a built-in kind of input"),
        (lambda: {"head": hooked(mh.SoftmaxHead(3, 2))}, "it has a hook"),
        (lambda: {"head": torch.nn.utils.parametrizations.weight_norm(mh.SoftmaxHead(3, 2))}, "cannot be built again"),
        (lambda: {"head": mh.SoftmaxHead.from_linear(hooked(torch.nn.Linear(3, 2)))}, "cannot be built again"),
        (lambda: {"head": Scaled(3, 2, scale=5)}, "other scores"),
        (lambda: {"backbone": hooked(MLP(3, [3]))}, "the backbone has hooks"),
    ],
)
def test_what_could_not_be_opened_again_is_not_saved(parts, words, tmp_path):
    with pytest.raises(mh.InputError, match=words):
        mh.Model(classes="ab", **{"head": mh.SoftmaxHead(3, 2)} | parts()).save(tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_a_heads_own_settings_are_saved(tmp_path):
    class Described(Scaled):
        def settings(self):
            return {"scale": self.scale}

    model, features = mh.Model(Described(3, 2, scale=5), "ab"), torch.randn(4, 3)
    model.save(tmp_path / "model")
    near(mh.load(tmp_path / "model", head=Described).predict_proba(features), model.predict_proba(features), 0)
