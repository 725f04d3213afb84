import numpy as np
import pandas as pd
import pytest
from helpers import easy, near, run

import manyheads as mh

pytestmark = pytest.mark.usefixtures("in_tmp")
QUIET = pytest.mark.filterwarnings("ignore::manyheads.DataWarning")


def accuracy(model, frame):
    return (model.predict(frame) == frame.y).mean()


def mixed(seed):
    rng, frame = np.random.default_rng(seed), easy(200, seed)
    return frame.assign(
        count=pd.array(rng.integers(5000, size=200), "Int64"),
        mass=np.where(rng.random(200) < 0.1, np.nan, rng.uniform(1, 900, 200).round(3)),
        flag=rng.random(200) < 0.5,
        town=rng.choice(["Brno", "Zürich", "a, b", None], 200),
        zone=rng.choice(["007", "01", "12"], 200),
        when=pd.Timestamp("2021-05-06", tz="Europe/Prague") + pd.to_timedelta(rng.integers(10**7, size=200), "s"),
        wait=pd.to_timedelta(rng.integers(10**6, size=200), "s"),
    )


@pytest.mark.parametrize("seed", range(3))
@QUIET
def test_a_csv_a_parquet_file_and_a_frame_give_the_same_answers(seed):
    frame = mixed(seed)
    frame.to_csv("t.csv", index=False)
    frame.to_csv("german.csv", index=False, sep=";", decimal=",")
    frame.to_parquet("t.parquet")
    forms = [frame, "t.csv", "german.csv", "t.parquet"]
    models = [mh.train(form, "y").model for form in forms]
    assert {len(model.inputs.names) for model in models} == {8}
    other_units = frame.assign(
        wait=frame.wait.astype("timedelta64[ms]"), when=frame.when.dt.tz_convert("UTC").dt.as_unit("s")
    )
    other_types = frame.astype({"town": "category", "zone": "category", "flag": int, "count": float, "x": str})
    for model in models:
        for form in (*forms, other_units, other_types, pd.read_csv("t.csv")):
            near(model.predict_proba(form), models[0].predict_proba(frame), 1e-5)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda frame: {"when": frame.when.astype("int64")}, "is not a date"),
        (lambda frame: {"wait": frame.wait.astype("int64")}, "is not a duration"),
        (lambda frame: {"town": frame.town.astype("category").cat.codes}, "is a code"),
        (lambda frame: {"count": frame.wait}, "unit of column 'count' is duration"),
        (lambda frame: {"price": frame.price.str.replace("$", "€")}, "is €, and in training it was \\$"),
        (lambda frame: {"rate": frame.rate.str.rstrip("%")}, "is none, and in training it was %"),
    ],
)
@QUIET
def test_ticks_codes_and_other_units_are_refused(change, words):
    frame = mixed(0).assign(price=[f"${row % 37}" for row in range(200)], rate=[f"{row % 41}%" for row in range(200)])
    model = mh.train(frame, "y", l2=0.01).model
    with pytest.raises(mh.InputError, match=words):
        model.predict(frame.assign(**change(frame))[3:6])


def test_the_decimal_mark_of_training_is_saved():
    frame = easy().assign(x=lambda frame: (4000 + 500 * frame.x).round().map("{:,.0f}".format).str.replace(",", "."))
    frame.to_csv("t.csv", index=False)
    mh.train("t.csv", "y", decimal=",", out="run")
    run("predict", "model=run", "input=t.csv", "output=out.csv")
    assert pd.read_csv("out.csv").prediction.tolist() == mh.load("run").predict(frame).tolist()
    assert accuracy(mh.load("run"), frame) > 0.9


@pytest.mark.parametrize(("rows", "cells"), [(400, [99_999]), (2000, [-9999] * 3), (400, [1e300, -1e300])])
def test_extreme_cells_do_not_flatten_a_column(rows, cells):
    frame = easy(rows)
    frame.loc[: len(cells) - 1, "x"] = cells
    assert accuracy(mh.train(frame, "y", test_fraction=0).model, easy(2000, seed=1)) > 0.9


def test_a_far_value_has_a_bounded_pull_and_is_counted():
    rng = np.random.default_rng(1)
    frame = easy().assign(noise=rng.normal(size=400), day=pd.to_datetime(rng.integers(19_000, 19_300, 400), unit="D"))
    model, clear = mh.train(frame, "y").model, frame[(frame.x - 1.5).abs() > 2][:50]
    for far in ({"noise": 1e9}, {"noise": -1e9}, {"day": "2202-01-01"}):
        with pytest.warns(mh.DataWarning, match="far outside the training range.* 50 rows"):
            assert model.predict(clear.assign(**far)).tolist() == model.predict(clear).tolist()


@QUIET
def test_rows_that_trained_can_be_predicted():
    frame = easy().assign(size=["unknown" if row < 100 else str(row / 3) for row in range(400)])
    assert len(mh.train(frame, "y").model.predict(frame[:20])) == 20


@pytest.mark.parametrize("form", ["table", "table with ids", "ids with gaps", "other spellings", "array"])
@pytest.mark.parametrize("fit", ["exact", "sgd"])
@QUIET
def test_copies_stay_on_one_side_of_every_split(form, fit):
    rng = np.random.default_rng(0)
    features, target = np.tile(rng.normal(size=(100, 200)), (3, 1)), np.tile(rng.integers(2, size=100), 3)
    data = features if form == "array" else pd.DataFrame(features)
    data = data.assign(id=range(300)) if form == "table with ids" else data
    data = data.assign(id=[None, None, *range(298)]) if form == "ids with gaps" else data
    if form == "other spellings":
        data = pd.concat([data[:100].map(f"{{:.{digits}f}}".format) for digits in (30, 31, 32)])
    metrics = mh.train(data, target, fit=fit, l2=1e-3, trainer={"max_epochs": 10}).metrics
    assert max(metrics["test"]["accuracy"], metrics["val"]["accuracy"]) < 0.85
    assert "200 rows are duplicates" in metrics["notes"][-1]


@QUIET
def test_many_copies_of_measurements_are_no_coincidence():
    rng = np.random.default_rng(0)
    features, target = np.tile(rng.normal(size=(100, 200)), (25, 1)), np.tile(rng.integers(2, size=100), 25)
    assert mh.train(features, target, l2=1e-3).metrics["test"]["accuracy"] < 0.85


def test_columns_with_no_names_are_never_shifted():
    frame = pd.DataFrame({"id": range(400), "noise": np.random.default_rng(1).normal(size=400)}).join(easy())
    frame.to_csv("t.csv", header=False, index=False)
    model, unnamed = mh.train("t.csv", 4, header=False).model, pd.read_csv("t.csv", header=None)
    for rows in (unnamed.drop(columns=0), unnamed.iloc[:, ::-1]):
        near(model.predict_proba(rows), model.predict_proba(unnamed), 0)
    with pytest.raises(mh.InputError, match="3 unnamed columns; give 2"):
        mh.train(frame, "y").model.predict(frame.drop(columns="id").to_numpy())
    for headed in (frame, unnamed):
        headed.to_csv("headed.csv", index=False)
        with pytest.raises(mh.InputError, match="seems to start with a header"):
            model.predict("headed.csv")
    model.save("model")
    run("predict", "model=model", "input=headed.csv", "output=out.csv", "header=true")
    assert pd.read_csv("out.csv").prediction.tolist() == model.predict(unnamed).tolist()


def test_rows_that_repeat_by_nature_are_split_freely():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({name: rng.choice(list("abcde"), 600) for name in "pqr"}).assign(y=lambda f: f.p == "a")
    metrics = mh.train(frame.assign(twin=frame.p.str.upper()), "y").metrics
    assert (metrics["rows"]["test"], len(metrics["notes"])) == (120, 1)


def test_test_rows_that_also_stand_in_training_are_counted():
    result = mh.train(easy(), "y", test=pd.concat([easy()[:7], easy(30, seed=1)]))
    assert "7 of the 37 test rows also occur in the training data" in str(result)


@pytest.mark.parametrize("labels", [[0, 1], [-1, 10], [False, True], [0.0, 1.0], ["no", "yes"]], ids=str)
def test_labels_keep_their_type(labels):
    frame = easy().assign(y=lambda frame: np.array(labels)[frame.y])
    frame.to_csv("t.csv", index=False)
    for place, data in enumerate((frame, "t.csv")):
        mh.train(data, "y", l2=0.01).model.save(f"model{place}")
        model = mh.load(f"model{place}")
        assert list(map(repr, model.classes)) == list(map(repr, labels))
        assert accuracy(model, frame) > 0.9
    run("predict", "model=model1", "input=t.csv", "output=out.parquet")
    assert pd.read_parquet("out.parquet").prediction.dtype == frame.y.dtype


def test_digits_that_are_text_stay_text():
    frame = easy().astype({"y": str})
    assert mh.train(frame, "y", l2=0.01).model.classes == ["0", "1"]
    frame.replace({"y": {"0": "007", "1": "8"}}).to_csv("t.csv", index=False)
    assert mh.train("t.csv", "y", l2=0.01).model.classes == ["007", "8"]


def test_the_figures_follow_the_weights():
    """Each row stands once with its right label and a count of 19, and once with the wrong one and a count of 1."""
    right = easy().assign(y=lambda frame: (frame.x > 1.5).astype(int), count=19)
    frame = pd.concat([right, right.assign(y=1 - right.y, count=1)], ignore_index=True)
    metrics = mh.train(frame, "y", weight="count", test=frame.copy(), class_weight="balanced").metrics
    assert metrics["test"]["accuracy"] == pytest.approx(0.95, abs=0.02)
    assert metrics["val"]["accuracy"] == pytest.approx(0.95, abs=0.03)
    assert np.sum(metrics["test"]["confusion_matrix"]) == 8000


@QUIET
def test_a_wide_table():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 2000)).round(3)).assign(y=np.arange(50) % 2)
    frame.to_csv("t.csv", index=False)
    model = mh.train("t.csv", "y", l2=0.1).model
    near(model.predict_proba("t.csv"), model.predict_proba(frame), 1e-6)


@pytest.mark.filterwarnings("ignore::manyheads.DataWarning")
def test_columns_are_looked_up_together_and_not_one_by_one(in_tmp, monkeypatch):
    """Each look-up indexes all names, so one for each column would take quadratic time."""
    from manyheads.io.table import Table

    table = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 300))).add_prefix("x").assign(y=np.arange(30) % 2)
    table.to_csv("wide.csv", index=False)
    calls, find = [], Table.find
    monkeypatch.setattr(Table, "find", lambda *given: calls.append(1) or find(*given))
    mh.train("wide.csv", target="y", l2=1.0).model.predict("wide.csv")
    assert len(calls) < 100
