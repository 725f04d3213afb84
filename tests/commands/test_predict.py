import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ROOT, near, plants, refusal, run, shell, train

import manyheads as mh
from manyheads.io import delimited


@pytest.fixture(autouse=True)
def _models(in_tmp):
    shutil.copytree(ROOT / "tests" / "fixtures" / "format1", in_tmp, dirs_exist_ok=True)


def small_batches(monkeypatch):
    monkeypatch.setattr(delimited, "BATCH_CELLS", 1)
    monkeypatch.setattr(delimited, "FEWEST_BATCH_ROWS", 100)


def predict(model, source, *words, output="out.csv"):
    run("predict", f"model={model}", f"input={source}", f"output={output}", *words)
    return (
        pd.read_csv(output, keep_default_na=False, dtype={"prediction": str, "tag": str})
        if output.endswith("csv")
        else pd.read_parquet(output)
    )


@pytest.mark.parametrize("output", ["out.csv", "out.parquet"])
def test_one_row_out_for_each_row_in(output, monkeypatch):
    small_batches(monkeypatch)
    frame, model = plants(250).assign(tag=[f"{row:04}" for row in range(250)]), mh.load("table")
    frame.loc[3, ["soil", "seeds"]] = "moon dust", None
    frame.drop(columns="kind").iloc[:, ::-1].rename(columns=str.title).to_csv(
        "in.csv", index=False, sep=";", decimal=","
    )
    with pytest.warns(mh.DataWarning, match="moon dust"):
        result, probs, sets = (
            predict("table", "in.csv", "id=tag", output=output),
            model.predict_proba(frame),
            model.predict_set(frame),
        )
    assert list(result) == ["Tag", "prediction", "prediction_set", *(f"p_{name}" for name in model.classes)]
    assert result.Tag.astype(str).str.zfill(4).tolist() == frame.tag.tolist()
    assert (result.prediction == np.array(model.classes)[probs.argmax(1)]).all()
    assert [names if output == "out.csv" else "|".join(names) for names in result.prediction_set] == list(
        map("|".join, sets)
    )
    near(result.iloc[:, 3:].to_numpy().copy(), probs, 1e-6)


def test_formulas_stay_text_and_numbers_stay_numbers():
    names = ["=1+1", "-1", "+2.5e3", "@home", "-x"]
    head = mh.SoftmaxHead(5, 5, bias=False)
    head.weight.data = torch.eye(5)
    mh.Model(head, names).save("odd")
    np.save("in.npy", np.eye(5))
    assert predict("odd", "in.npy").prediction.tolist() == ["'=1+1", "-1", "+2.5e3", "'@home", "'-x"]
    assert predict("odd", "in.npy", output="out.parquet").prediction.tolist() == names


@pytest.mark.parametrize(("classes", "words", "k"), [(6, ["top_k=2"], 2), (1001, [], 5)])
def test_the_top_k_replace_the_probabilities(classes, words, k):
    head, features = mh.SoftmaxHead(3, classes), torch.randn(4, 3)
    mh.Model(head, range(classes)).save("many")
    np.savez("in.npz", features=features)
    result, best = predict("many", "in.npz", *words), head(features).softmax(-1).topk(k)
    near(result.filter(like="_class").to_numpy().copy(), best.indices, 0)
    near(result.filter(like="_probability").to_numpy().copy(), best.values, 1e-6)
    assert result.shape == (4, 1 + 2 * k)


def test_labels_are_joined_and_their_threshold_can_be_changed():
    np.save("in.npy", np.array([[0, -4], [4, -4], [4, 4]], "f4"))
    assert predict("labels", "in.npy").prediction.tolist() == ["", "east", "east|north"]
    assert predict("labels", "in.npy", "threshold=0").prediction.tolist() == ["east|north|west"] * 3


def test_a_failure_leaves_the_input_and_an_older_output_alone(monkeypatch):
    small_batches(monkeypatch)
    Path("in.csv").write_text(content := plants(400).to_csv(index=False) + "cut,short")
    Path("out.csv").write_text("older")
    Path("link.csv").symlink_to("in.csv")
    before = set(Path().iterdir())
    assert "overwrite=true" in refusal("predict", "model=table", "input=in.csv", "output=out.csv")
    assert "line 402" in refusal("predict", "model=table", "input=in.csv", "output=out.csv", "overwrite=true")
    assert "output is the input" in refusal("predict", "model=table", "input=in.csv", "output=link.csv")
    assert "trained on an array" in refusal("predict", "model=labels", "input=in.csv", "output=new/out.csv")
    assert ".csv or .parquet" in refusal("predict", "model=table", "input=in.csv", "output=out.txt")
    assert "output is not set" in refusal("predict", "model=table", "input=in.csv")
    assert (Path("in.csv").read_text(), Path("out.csv").read_text(), set(Path().iterdir())) == (
        content,
        "older",
        before,
    )


@pytest.mark.parametrize("place", [0, 5])
@pytest.mark.parametrize("row", ["Total,1,2,,", "a,cm,pieces,,", "a,$,,,", "a,<0.1,#N/A,,", "a,tall,many,clay,"])
@pytest.mark.filterwarnings("ignore::manyheads.DataWarning")
def test_no_row_that_could_be_data_is_dropped(row, place):
    header, *lines = plants(5).to_csv(index=False).splitlines()
    Path("in.csv").write_text("\n".join([header, *lines[:place], row, *lines[place:]]))
    result = predict("table", "in.csv").drop(index=place)
    near(result.filter(like="p_").to_numpy().copy(), mh.load("table").predict_proba(plants(5)), 1e-6)


@pytest.mark.parametrize(("dropped", "rows", "fate"), [([], 5, "skipped"), (["kind"], 6, "predicted")])
def test_a_row_of_empty_cells_is_data_unless_it_lacks_more_than_features(dropped, rows, fate):
    frame = plants(5).drop(columns=dropped)
    Path("in.csv").write_text(frame.to_csv(index=False) + "," * (frame.shape[1] - 1))
    with pytest.warns(mh.DataWarning, match=f"line 7 has only empty cells. Such rows are {fate}"):
        assert len(predict("table", "in.csv")) == len(mh.load("table").predict("in.csv")) == rows


@pytest.mark.parametrize(("content", "mark"), [('m\n"2,272"\n"8,100"', ","), ("m;z\n2.272;1\n8.100;1", ".")])
def test_a_decimal_mark_that_training_did_not_show_is_asked_for(content, mark):
    frame = pd.DataFrame({"m": np.linspace(1, 9, 40), "y": ["low"] * 20 + ["high"] * 20}).sample(frac=1)
    (model := mh.train(frame, "y").model).save("model")
    Path("in.csv").write_text(content)
    assert "decimal=. or decimal=," in refusal("predict", "model=model", "input=in.csv", "output=out.csv")
    with pytest.raises(mh.InputError, match=r"decimal='\.' or decimal=','"):
        model.predict("in.csv")
    near(model.predict_proba("in.csv", decimal=mark), model.predict_proba({"m": [2.272, 8.1]}), 1e-6)


@pytest.mark.parametrize("output", ["out.csv", "out.parquet"])
def test_only_earlier_predictions_are_replaced_unasked(output):
    plants().to_csv("in.csv", index=False)
    assert list(predict("table", "in.csv", "id=[kind,sown]", output=output))[:3] == ["kind", "sown", "prediction"]
    predictions = predict("table", "in.csv", "id=[kind,sown]", "top_k=1", output=output)
    for table in (plants(), predictions.join(plants().seeds), pd.DataFrame({"prediction": ["ill"], "p_value": [0.1]})):
        (table.to_csv if output == "out.csv" else table.to_parquet)(output, index=False)
        before = Path(output).read_bytes()
        assert "overwrite=true" in refusal("predict", "model=table", "input=in.csv", f"output={output}")
        assert Path(output).read_bytes() == before
    assert len(predict("table", "in.csv", "overwrite=true", output=output)) == 90


def test_a_file_with_no_header_is_read_with_or_without_its_target():
    frame = plants().drop(columns="sown")
    frame.to_csv("all.csv", header=False, index=False)
    frame.iloc[:, 1:].to_csv("new.csv", header=False, index=False)
    train("data=file", "data.path=all.csv", "data.target=1", "data.header=false", "l2=0.01")
    model, expected = mh.load("run"), predict("run", "all.csv")
    assert expected.equals(predict("run", "new.csv"))
    assert (expected.prediction == frame.kind).mean() > 0.8
    for rows in (pd.read_csv("all.csv", header=None), pd.read_csv("new.csv", header=None), "new.csv"):
        assert model.predict(rows).tolist() == expected.prediction.tolist()


def test_predict_does_not_import_lightning():
    plants().to_csv("in.csv")
    code = "import sys; from manyheads.commands.cli import main; main(); print(*sys.modules)"
    modules = shell(sys.executable, "-c", code, "predict", "model=table", "input=in.csv", "output=out.csv").split()
    assert "torch" in modules
    assert not {"lightning", "torchmetrics"} & set(modules)


def test_export_says_what_it_leaves_out(capsys):
    assert "column 'sown' holds more than" in refusal("export", "model=table", "output=a.onnx")
    run("export", "model=table", "output=a.onnx", "encoded=true")
    assert "Not exported: the encoding of the table" in capsys.readouterr().out
    assert Path("a.onnx").stat().st_size > 0


def test_the_six_word_example(capsys):
    run("sample", "temperature=0.5")
    output = capsys.readouterr().out
    assert "0.78004" in output
    assert "1.00 bits" in output
    run("sample", "min_probability=0.1")
    assert "temperature 6.076" in capsys.readouterr().out
    assert "temperature is -1" in refusal("sample", "temperature=-1")


def test_text_from_a_token_head(capsys):
    assert train("data=tokens", "trainer.max_epochs=15")["test"]["accuracy"] > 0.4

    def generate(*words):
        capsys.readouterr()
        run("sample", "model=run/model", "prompt=In the", "length=12", *words)
        return capsys.readouterr().out

    assert generate("seed=1") == generate("seed=1") != generate("seed=2")
    assert generate("temperature=0") == generate("top_k=1", "seed=5") == generate("entropy_bits=0")
    assert generate("temperature=0").split()[2].rstrip(".") in ("morning", "evening")
    assert "does not know 'zebra', ','" in refusal("sample", "model=run/model", "prompt=the zebra, the cat")


@pytest.mark.parametrize("kind", ["Pictures", "Tokens"])
def test_ones_own_backbone_goes_through_predict_and_export(kind):
    import onnxruntime

    Path("mine/backbone").mkdir(parents=True)
    Path("mine/backbone/own.yaml").write_text(
        "# @package _global_\ndefaults:\n  - override /fit: sgd\n"
        f"backbone:\n  network:\n    _target_: own_networks.{kind}\n"
    )
    Path("mine/own_networks.py").write_text(
        "from torch import nn\n"
        "def Pictures():\n    return nn.Sequential(nn.Conv2d(3, 4, 4), nn.Flatten())\n"
        "def Tokens(in_features):\n"
        "    return nn.Sequential(nn.Embedding(9, 2), nn.Flatten(), nn.Linear(2 * in_features, 3))\n"
    )
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(40, 3, 4, 4)).astype(np.float32) if kind == "Pictures" else rng.integers(9, size=(40, 6))
    np.savez("a.npz", features=rows, target=np.arange(40) % 2)
    own = ["--config-dir", "mine"]
    train("data=file", "data.path=a.npz", "backbone=own", "trainer.max_epochs=1", *own)
    assert "--config-dir" in refusal("predict", "model=run/model", "input=a.npz", "output=out.csv")
    run("predict", "model=run/model", "input=a.npz", "output=out.csv", *own)
    run("export", "model=run", "output=own.onnx", *own)
    (probs,) = onnxruntime.InferenceSession("own.onnx").run(["probabilities"], {"features": rows})
    near(probs, pd.read_csv("out.csv")[["p_0", "p_1"]].to_numpy(), 1e-5)
    scored = pd.read_csv("run/predictions.csv").query("split == 'test'")
    near(probs[scored.row, scored.label], scored.p_label.to_numpy(), 1e-5)
