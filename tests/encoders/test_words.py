from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import blobs, near, run, train
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from tiny_encoders import WORDS, sentences

import manyheads as mh
from manyheads.preprocessing import content

pytestmark = [pytest.mark.usefixtures("in_tmp"), pytest.mark.filterwarnings("ignore::manyheads.DataWarning")]


def test_the_features_are_scikit_learns_tf_idf():
    rows, new = sentences(), [*sentences(seed=1).note, "APPLES and pears pears", "", "???"]
    model = mh.train(rows, target="kind", test_fraction=0, l2=0.01).model
    peers = [
        TfidfVectorizer(sublinear_tf=True, min_df=2, **settings).fit(rows.note)
        for settings in ({"ngram_range": (1, 2)}, {"analyzer": "char_wb", "ngram_range": (2, 4)})
    ]
    expected = sparse.hstack([peer.transform(new) for peer in peers]).toarray() / 2**0.5
    near(model.inputs.encode(new).take().to_dense(), expected, 1e-5)


def test_a_csv_of_texts_takes_the_two_commands_and_names_its_words():
    sentences().assign(ticket=[f"T-{row}" for row in range(150)]).to_csv("a.csv", index=False)
    metrics = train("data=file", "data.path=a.csv", "data.target=kind")
    assert (metrics["test"]["accuracy"], metrics["columns"]["ticket"][:23]) == (1, "left out: an identifier")
    Path("new.csv").write_text('note\n"My PLUM, sadly"\nan owl\n')
    run("predict", "model=run", "input=new.csv", "output=out.csv")
    assert pd.read_csv("out.csv").prediction.tolist() == ["fruit", "beast"]
    for kind, name in mh.load("run").coefficients().filter(like="note: ", axis=0).idxmax().items():
        assert name.removeprefix("note: ") in WORDS[kind].split()


@pytest.mark.parametrize(
    ("first", "second", "others", "space"),
    [
        ("信用卡丢了", "转账失败", ["我的", "今天", "请问", "怎么办", "你好", "谢谢"], ""),
        ("บัตรหาย", "โอนเงิน", ["ของฉัน", "วันนี้", "ช่วยด้วย", "ครับ", "ทำไม", "สวัสดี"], ""),
        ("काम", "कीमा", ["मेरा", "आज", "क्यों", "नहीं", "है", "यह"], " "),
        ("Карта", "перевод", ["моя", "где", "не", "уже", "как", "это"], " "),
        ("😀", "😡", ["so", "very", "it", "is", "now", "oh"], " "),
    ],
)
def test_any_script(first, second, others, space):
    rng = np.random.default_rng(0)
    texts = [space.join(rng.permutation([word, *rng.choice(others, 4)])) for word in [first, second] * 60]
    made = mh.train(pd.DataFrame({"text": texts, "y": [0, 1] * 60}), target="y")
    assert made.metrics["columns"]["text"].startswith("text: TF-IDF")
    assert made.model.predict([first.upper(), second]).tolist() == [0, 1]


@pytest.mark.parametrize(
    "form",
    [
        "user{}@example.org",
        "https://example.org/a/{}",
        "Ann{0} Lee{0}",
        "Order no. {0} / {0}",
        "scan_{}.jpg",
        "{0:08x}-aa",
    ],
)
def test_identifiers_are_no_text_unless_they_are_named(form):
    rows = sentences().assign(key=[form.format(7919 * row) for row in range(150)])
    assert mh.train(rows, target="kind", l2=0.1).metrics["columns"]["key"].startswith("left out: an identifier")
    assert mh.train(rows, target="kind", l2=0.1, text="key").metrics["columns"]["key"].startswith("text")


def test_texts_alone_and_a_sentence_that_is_no_file():
    rows = sentences()
    for texts in (rows.note, rows.note.tolist(), rows.note.to_numpy()):
        model = mh.train(texts, rows.kind.tolist(), test=(["a fig", "a saw"], ["fruit", "tool"]), l2=0.001).model
        assert model.predict(texts).tolist() == rows.kind.tolist()
    with pytest.raises(mh.InputError, match="give it in a list"):
        model.predict("my old fig " * 100)


def test_the_vocabulary_is_capped_and_comes_from_the_training_rows_alone(monkeypatch):
    monkeypatch.setattr(content, "MOST_TERMS", 30)
    made = mh.train(sentences(), target="kind", test=sentences(seed=1).assign(note="zzz zzz zzz"), l2=0.1)
    assert len(names := made.model.coefficients().index) == 60
    assert not names.str.contains("zz").any()
    assert list(made.metrics["test"]["moved_columns"]) == ["note"]


def embedded(rows, seed):
    features, target = blobs(rows, 100, 20, seed=seed, distance=0.35)
    rng = np.random.default_rng(seed)
    vectors = list((features / features.norm(dim=1, keepdim=True)).numpy())
    noise = dict(zip("abc", rng.normal(size=(3, rows)), strict=True))
    return pd.DataFrame({"vector": vectors, **noise, "useful": target % 2 + rng.normal(size=rows) / 4, "y": target})


def test_useless_columns_cost_little_beside_a_vector_and_a_useful_one_helps():
    rows, test = embedded(160, 0), embedded(3000, 1)
    alone, noisy, helped = (
        mh.train(rows, target="y", test=test, columns=["vector", *others]) for others in ([], "abc", ["useful"])
    )
    accuracies = [made.metrics["test"]["accuracy"] for made in (alone, noisy, helped)]
    assert accuracies[0] - 0.015 < accuracies[1] < accuracies[0] + 0.03 < accuracies[2]
    helped.save("run")
    assert mh.evaluate("run", test)["accuracy"] == accuracies[2]
    assert helped.metrics["val"]["log_loss"] == pytest.approx(helped.metrics["test"]["log_loss"], rel=0.35)


def test_banking77_from_its_csv(real_data):
    files = [real_data / "banking77" / name for name in ("train.csv", "test.csv")]
    assert mh.train(files[0], target="category", test=files[1]).metrics["test"]["accuracy"] >= 0.91


def test_copies_of_a_text_stay_on_one_side_whatever_else_differs():
    once = sentences(80).drop_duplicates("note")
    table = pd.concat([once.assign(rater="a"), once.assign(rater="b", note=once.note.str.upper())], ignore_index=True)
    splits = mh.train(table, target="kind", l2=0.1).predictions.split
    assert splits.groupby(table.note.str.lower()).nunique().max() == 1


@pytest.mark.parametrize("wording", ["Support ticket no {}", "お問い合わせ番号{}"])
def test_a_number_inside_fixed_words_is_an_identifier(wording):
    table = sentences().sort_values("kind").assign(ticket=[wording.format(1000 + row) for row in range(150)])
    assert mh.train(table, target="kind", l2=0.1).model.inputs.names == ["note"]


def test_curly_quotes_are_straight_ones():
    table = sentences()
    model = mh.train(table.assign(note=table.note + " isn't"), target="kind", l2=0.1).model
    near(model.predict_proba(["my saw isn’t"]), model.predict_proba(["my saw isn't"]), 0)
