import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import from_the_hub, near, refusal, run, train
from sentence_transformers import SentenceTransformer
from tiny_encoders import SIZES, sentences, text_encoder
from transformers import AutoModel, AutoTokenizer, RobertaConfig, RobertaModel

import manyheads as mh
from manyheads.encoders.kinds import TextEncoder, open_encoder
from manyheads.training import ClassifierModule

pytestmark = [pytest.mark.usefixtures("in_tmp"), pytest.mark.filterwarnings("ignore::manyheads.DataWarning")]
TEXTS = ["my old pear", "owl", "the very old saw is gone " * 5, "owl"]
FORMULAS = {
    "cls": lambda tokens: tokens[0],
    "lasttoken": lambda tokens: tokens[-1],
    "max": lambda tokens: tokens.amax(0),
    "mean": lambda tokens: tokens.mean(0),
    "mean_sqrt_len_tokens": lambda tokens: tokens.sum(0) / len(tokens) ** 0.5,
    "weightedmean": lambda tokens: np.average(tokens, 0, np.arange(len(tokens)) + 1),
}


def vectors(folder, texts=TEXTS, device="cpu"):
    encoder = open_encoder(folder).to(device)
    return encoder.embed(texts)


def token_vectors(folder, text, most=12):
    batch = AutoTokenizer.from_pretrained(folder)(text, truncation=True, max_length=most, return_tensors="pt")
    return AutoModel.from_pretrained(folder)(**batch).last_hidden_state[0].detach()


@pytest.fixture
def encoded(monkeypatch):
    """How many texts each call of the network was given, the probes of its width aside."""
    counts, batches = [], TextEncoder.encoded
    monkeypatch.setattr(TextEncoder, "encoded", lambda self, items: counts.append(len(items)) or batches(self, items))
    return counts


@pytest.mark.parametrize("mode", FORMULAS)
def test_pooling_is_the_formula_on_each_text_alone(mode, device):
    folder = text_encoder("tiny", {"pooling_mode": mode}, normalize=False)
    near(
        vectors(folder, device=device), np.stack([FORMULAS[mode](token_vectors(folder, text)) for text in TEXTS]), 1e-4
    )


@pytest.mark.parametrize("is_pooled", [True, False])
def test_the_prompt_and_the_norm_are_the_folders(is_pooled):
    folder = text_encoder("tiny", {"pooling_mode_mean_tokens": True, "include_prompt": is_pooled}, prompt="the query ")
    means = torch.stack([token_vectors(folder, f"the query {text}")[0 if is_pooled else 3 :].mean(0) for text in TEXTS])
    near(vectors(folder), torch.nn.functional.normalize(means), 1e-5)


def test_a_published_model_gives_the_mean_of_its_tokens_at_length_1():
    name = from_the_hub("sentence-transformers/all-MiniLM-L6-v2")
    texts = ["Where is my card?", "Ünïcode and 数字 " * 200]
    near(
        vectors(name, texts),
        torch.nn.functional.normalize(torch.stack([token_vectors(name, text, 256).mean(0) for text in texts])),
        1e-5,
    )


def test_the_gradients_are_those_of_torchs_own_linear_layers():
    encoder = open_encoder(text_encoder("tiny", normalize=False))
    batch, weights = encoder.batch(TEXTS * 300), list(encoder.network[0].model.encoder.parameters())
    ours, own = (torch.autograd.grad(route(batch)[:, 0].mean(), weights) for route in (encoder, encoder.pooled))
    torch.testing.assert_close(ours, own, atol=1e-5, rtol=1e-3)


def test_the_saved_model_works_alone_and_the_summary_counts_what_was_cut(capsys):
    rows = sentences()
    rows.loc[:6, "note"] += " very" * 20
    rows.loc[7, "note"] = None
    rows.to_csv("a.csv", index=False)
    words = ["data=file", "data.path=a.csv", "data.target=kind", "data.test_fraction=0"]
    assert train(*words, f"encoder={Path(text_encoder('tiny')).resolve()}")["val"]["accuracy"] > 0.8
    assert "over 12 tokens. Such a text is cut short there. 7 rows have one" in capsys.readouterr().out
    expected = mh.load("run").predict_proba(rows)
    shutil.rmtree("tiny")
    Path("run/model").rename("alone")
    assert {path.suffix for path in Path("alone").rglob("*.*")} == {".json", ".safetensors"}
    assert not any(str(Path.cwd()) in path.read_text() for path in Path("alone").rglob("*.json"))
    run("predict", "model=alone", "input=a.csv", "output=out.csv")
    near(pd.read_csv("out.csv").filter(like="p_").to_numpy(), expected, 1e-5)
    run("export", "model=alone", "output=head.onnx", "encoded=true")
    assert Path("head.onnx").stat().st_size < 20_000
    Path("alone/text_encoder/adapter_config.json").write_text("{}")
    with pytest.raises(mh.InputError, match="do not match their checksums"):
        mh.load("alone")


def test_each_text_is_encoded_once_for_each_set_of_weights(encoded, monkeypatch):
    monkeypatch.setenv("MANYHEADS_CACHE", "cache")
    rows = sentences().drop_duplicates("note")

    def count(rows, encoder, **settings):
        encoded.clear()
        return mh.train(rows, target="kind", encoder=encoder, l2=0.01, **settings), sum(encoded)

    assert count(rows[:100], text_encoder("tiny"))[1] == 100
    shutil.copytree("tiny", "copy")
    cached, new = count(rows, "copy", seed=1)
    assert new == len(rows) - 100
    assert count(rows, text_encoder("tiny", seed=1))[1] == len(rows)
    assert count(rows, text_encoder("tiny", normalize=False))[1] == len(rows)
    for path in Path("cache").iterdir():
        path.write_text("no database" * 100)
    fresh, new = count(rows, "copy", seed=1)
    assert "is not used" in fresh.metrics["warnings"][0]
    near(fresh.predictions.p_label.to_numpy(), cached.predictions.p_label.to_numpy(), 1e-4)
    monkeypatch.setenv("MANYHEADS_CACHE", "off")
    assert count(rows, "copy")[1] == count(rows, "copy")[1] == len(rows)


def test_no_file_of_an_encoder_has_code_run():
    folder = Path(text_encoder("tiny"))
    expected, config = vectors("tiny"), json.loads((folder / "config.json").read_text())
    (folder / "own.py").write_text("raise SystemExit('imported')")
    config |= {"auto_map": {"AutoModel": "own.Model", "AutoConfig": "own.Config"}, "attn_implementation": "nothing"}
    (folder / "config.json").write_text(json.dumps(config))
    near(vectors("tiny"), expected, 0)
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "own"}))
    with pytest.raises(mh.InputError, match="own code is never run"):
        open_encoder("tiny")
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 2}))
    with pytest.raises(mh.InputError, match="lacks the weights"):
        open_encoder("tiny")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(mh.InputError, match="nothing is unpickled"):
        open_encoder("tiny")


def test_what_is_missing_is_named(monkeypatch):
    def offline(*_, **__):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.snapshot_download", offline)
    assert "copy the model's folder here" in refusal("train", "encoder=some/model")
    assert "no column holds any. Name one with data.text" in refusal("train", f"encoder={text_encoder('tiny')}")
    assert "Give one with encoder=" in refusal("train", "fit=finetune")
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "[encoders] extra" in refusal("train", "encoder=tiny")


def hard(rows, seed):
    """The class lies in two words together, which no penalised probe of a mean of random vectors can tell."""
    first, second = np.random.default_rng(seed).integers(2, size=(2, rows))
    texts = [
        f"{['cat', 'dog'][one]} is {['old', 'new'][two]} {row % 10}"
        for row, (one, two) in enumerate(zip(first, second, strict=True))
    ]
    return pd.DataFrame({"note": texts, "size": np.arange(rows) % 7, "kind": first ^ second})


def test_fine_tuning_learns_what_the_probe_cannot(monkeypatch):
    monkeypatch.setenv("MANYHEADS_CACHE", "cache")
    test, fit = hard(200, 1), {"kind": "finetune", "optimizer": {"lr": 0.01}}
    settings = {"target": "kind", "text": "note", "test": test, "encoder": text_encoder("tiny"), "l2": 1e-4}
    probe = mh.train(hard(600, 0), **settings).metrics["test"]
    made = mh.train(hard(600, 0), fit=fit, backbone={"lr": 0.01}, trainer={"max_epochs": 10}, out="run", **settings)
    assert made.metrics["fit"]["kept"] == "finetuned"
    assert made.metrics["test"]["log_loss"] < 0.1 < probe["log_loss"]
    assert mh.evaluate("run", test)["log_loss"] == pytest.approx(made.metrics["test"]["log_loss"], abs=1e-5)
    assert mh.train(hard(600, 0), **settings).metrics["test"] == probe  # the cache has no tuned vectors


def test_the_probe_is_kept_where_it_is_better():
    settings = {"target": "kind", "encoder": text_encoder("tiny")}
    made = mh.train(sentences(), fit="finetune", backbone={"lr": 1.0}, trainer={"max_epochs": 1}, out="run", **settings)
    assert "the probe is kept" in str(made)
    near(
        mh.load("run").predict_proba(sentences()),
        mh.train(sentences(), **settings).model.predict_proba(sentences()),
        1e-6,
    )


def test_a_saved_encoder_is_used_again_as_it_was_and_one_with_no_tokenizer_is_refused():
    encoder = text_encoder("tiny", {"pooling_mode_cls_token": True}, prompt="query ")
    first = mh.train(sentences(), target="kind", encoder=encoder, l2=0.01, out="run").model
    again = mh.train(sentences(), target="kind", encoder="run/model/text_encoder", l2=0.01).model
    near(again.predict_proba(sentences()), first.predict_proba(sentences()), 1e-6)
    assert len({file.stat().st_mode for file in Path("run/model/text_encoder").rglob("*.*")}) == 1
    for file in Path("tiny").glob("tokenizer*"):
        file.unlink()
    with pytest.raises(mh.InputError, match="no tokenizer"):
        mh.train(sentences(), target="kind", encoder="tiny")


def test_a_resumed_fine_tuning_equals_an_unbroken_one(monkeypatch):
    settings = {"target": "kind", "encoder": text_encoder("tiny"), "fit": "finetune", "l2": 0.01}
    unbroken, step = mh.train(sentences(), **settings).metrics["fit"], ClassifierModule.training_step

    def interrupted(module, batch, index):
        if module.current_epoch == 2:
            raise KeyboardInterrupt
        return step(module, batch, index)

    with monkeypatch.context() as patch:
        patch.setattr(ClassifierModule, "training_step", interrupted)
        with pytest.raises(KeyboardInterrupt):
            mh.train(sentences(), out="run", **settings)
    assert mh.train(sentences(), out="run", resume=True, **settings).metrics["fit"]["history"] == unbroken["history"]


def edit(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("config_sentence_transformers", {"truncate_dim": 8}),
        ("tokenizer_config", {"truncation_side": "left"}),
        ("tokenizer_config", {"chat_template": "{% for one in messages %}the query {{ one.content }}{% endfor %}"}),
    ],
)
def test_the_vectors_are_those_of_sentence_transformers(file, changes):
    edit(f"{text_encoder('tiny')}/{file}.json", **changes)
    expected = SentenceTransformer("tiny").encode(TEXTS)
    near(vectors("tiny"), expected, 1e-5)
    near((encoder := open_encoder("tiny"))(encoder.batch(TEXTS)), expected, 1e-5)
    mh.train(sentences(), "kind", encoder="tiny", l2=0.1).model.save("model")
    near(mh.load("model").inputs.encode(TEXTS).take(), expected, 1e-5)


def test_a_language_model_with_no_padding_token_gives_the_mean_of_its_tokens():
    name = from_the_hub("distilbert/distilgpt2")
    near(vectors(name), torch.stack([token_vectors(name, text, 1024).mean(0) for text in TEXTS]), 1e-3)


def test_a_long_text_is_cut_to_the_positions_that_roberta_has():
    AutoTokenizer.from_pretrained(text_encoder("tiny")).save_pretrained("roberta")
    RobertaModel(RobertaConfig(vocab_size=50, max_position_embeddings=514, **SIZES)).save_pretrained("roberta")
    near(vectors("roberta", ["owl " * 700])[0], token_vectors("roberta", "owl " * 700, 512).mean(0), 1e-5)
