"""Ordinary tables whose information a guess could destroy. Each is judged on fresh rows."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import easy, near, plants
from sklearn.metrics import log_loss

import manyheads as mh

pytestmark = [pytest.mark.usefixtures("in_tmp"), pytest.mark.filterwarnings("ignore::manyheads.DataWarning")]


def noisy(truth, rng):
    """Labels of which 97% can be got right."""
    return np.where(rng.random(len(truth)) < 0.03, ~truth, truth).astype(int)


def sales(rng, rows=3000):
    store = rng.integers(100, size=rows)
    columns = {"store": store, "store_name": [f"Shop {chr(65 + one % 26)}{one}" for one in store]}
    return columns | {"amount": rng.uniform(1, 900, rows).round(4)}, store * 7919 % 11 < 5


def only_stores(rng):
    columns, truth = sales(rng)
    return {name: columns[name] for name in ("store", "store_name")}, truth


def store_ids(rng):
    store = 1000 + rng.integers(50, size=4000)
    return {"store_id": store}, store * 7919 % 11 < 5


def long_ids(rng):
    store = rng.integers(50, size=2000)
    return {"store": 2**60 + store}, store % 2 == 0


def one_cell_of_zeros(rng):
    amounts = rng.integers(10**6, size=2000)
    return {"amount": ["00", *map(str, amounts[1:])]}, amounts > 500_000


def words_for_missing(rng):
    values, words = rng.normal(size=2000).round(4), rng.choice(["unknown", "tbd", "not given", "refused"], 2000)
    return {"x": np.where(rng.random(2000) < 0.07, words, values.astype(str))}, values > 0


def doses(rng):
    dose = rng.permutation(300) + 1
    return {"dose": dose}, dose > 150


def merchants(rng):
    shop, is_known = rng.integers(8, size=2000), rng.random(2000) > 0.22
    one_offs = ["".join(rng.choice(list("ghijklmnop"), 12)) for _ in range(2000)]
    return {"merchant": np.where(is_known, np.array(list("STUVWXYZ"))[shop], one_offs)}, is_known & (shop < 5)


def payments(rng):
    shop, names = rng.integers(6, size=600), ["GASMART", "BOOKLY", "PETZ", "GROCO", "TAXIS", "FLORUM"]
    return {"line": [f"CARD PAYMENT TO {names[one]} LTD REF {rng.integers(10**6)}" for one in shop]}, shop < 3


def short_titles(rng):
    kind, others = rng.integers(4, size=600), ["".join(rng.choice(list("ghijklmnop"), 5)) for _ in range(400)]
    words = [
        [["nurse", "doctor", "welder", "joiner"][one], *rng.choice(others, 1 + (rng.random() < 0.4))] for one in kind
    ]
    return {"title": list(map(" ".join, words))}, kind < 2


def printed_vectors(rng, printed=np.array):
    vectors = rng.normal(size=(1000, 12)).astype("f4")
    return {"embedding": [str(printed(row)) for row in vectors]}, vectors[:, 3] > vectors[:, 7]


def vectors_as_lists(rng):
    return printed_vectors(rng, list)


def bounds(rng):
    level = rng.lognormal(1, 1, 1500).round(2)
    return {"level": np.where(level < 0.8, "<0.8", np.where(level > 8, ">8", level.astype(str)))}, level > 2.5


def bins(rng):
    age = rng.uniform(0, 50, 600)
    return {"age": pd.cut(age, range(0, 51, 10))}, age // 10 % 2 == 0


def padded_codes(rng):
    code = rng.choice(["007", "7", "02", "2"], 600)
    return {"code": code}, np.char.startswith(code, "0")


def dotted_codes(rng):
    place = rng.integers(5, size=600)
    return {"code": np.array(["250.1", "401.9", "414.01", "428.1", "V58.6"])[place]}, place % 2 == 0


KINDS = [sales, only_stores, store_ids, long_ids, one_cell_of_zeros, words_for_missing, doses, merchants, payments]
KINDS += [short_titles, printed_vectors, vectors_as_lists, bounds, bins, padded_codes, dotted_codes]


@pytest.mark.parametrize("make", KINDS)
def test_what_decides_the_label_is_used(make):
    for seed, name in enumerate(("old.csv", "new.csv")):
        columns, truth = make(rng := np.random.default_rng(seed))
        pd.DataFrame(columns).assign(y=noisy(truth, rng)).to_csv(name, index=False)
    made = mh.train("old.csv", "y")
    assert min(mh.evaluate(made.model, "new.csv")["accuracy"], made.metrics["test"]["accuracy"]) > 0.9
    assert make is short_titles or "duplicates" not in str(made)


def random_table(seed, rows):
    """The columns' effects depend on the seed alone."""
    effects, rng = np.random.default_rng(seed).normal(size=(3, 40)), np.random.default_rng([seed, rows])
    shop, town, size = rng.integers(30, size=rows), rng.integers(12, size=rows), rng.normal(size=rows)
    count, day = rng.integers(5000, size=rows), rng.integers(700, size=rows)
    score = 1.5 * effects[0, shop] + effects[1, town] + effects[2, :3] @ [size, count / 1500 - 1.7, day / 200 - 1.7]
    columns = {"shop": 100 + shop, "town": [f"Town {chr(65 + one)}" for one in town], "size": size.round(4)}
    columns |= {"count": count, "day": pd.to_datetime(19_000 + day, unit="D")}
    return pd.DataFrame(columns).assign(y=(rng.logistic(size=rows) < score).astype(int))


def with_strays(table, name):
    cells = table[name].astype(str)
    cells.iloc[[3, 50, 51, 400]] = ["00", "see note", "#REF!", "1e9"]
    return table.assign(**{name: cells})


def through_a_file(table, name):
    table.to_csv(f"{len(table)}.csv", **({"sep": ";", "decimal": ","} if name in ("shop", "size") else {}))
    return f"{len(table)}.csv"


CHANGES = {
    "a copy": lambda table, name: table.assign(copy=table[name]),
    "strays": with_strays,
    "another name": lambda table, name: table.rename(columns={name: "id" if name != "count" else "customer_id"}),
    "a file": through_a_file,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(("seed", "name"), list(enumerate(["shop", "town", "size", "count", "day"])))
def test_a_harmless_change_costs_no_more_than_noise(seed, name, change):
    tables = random_table(seed, 2000), random_table(seed, 4000)
    losses = [
        mh.evaluate(mh.train(old, "y", test_fraction=0).model, new)["log_loss"]
        for old, new in (tables, [CHANGES[change](table, name) for table in tables])
    ]
    assert losses[1] < losses[0] + 0.012


def test_a_row_number_is_named_with_the_key_that_keeps_it_and_a_repeated_id_with_group():
    table = easy().assign(order=np.arange(400) * 3, shop_id=np.arange(400) % 20)
    with pytest.warns(mh.DataWarning) as caught:
        assert mh.train(table, "y").model.inputs.names == ["x", "shop_id"]
    first, second = (str(warning.message) for warning in caught)
    assert ("'order'" in first, "in columns" in first, "group='shop_id'" in second) == (True, True, True)
    assert mh.train(table, "y", columns=["x", "order"]).model.inputs.names == ["x", "order"]


def test_an_index_is_no_feature_but_can_have_a_role():
    table = easy().assign(closed_as=lambda rows: rows.y.map(["lost", "won"].__getitem__)).set_index("closed_as")
    table.to_parquet("t.parquet")
    for data in (table, "t.parquet"):
        assert mh.train(data, "y").model.inputs.names == ["x"]
    assert mh.train(table.drop(columns="y"), "closed_as").model.classes == ["lost", "won"]


@pytest.mark.parametrize(("name", "other"), [("CD4+", "CD4-"), ("margin ($)", "margin (%)"), ("pm2.5", "pm25")])
def test_a_sign_in_a_name_counts(name, other):
    model = mh.train(easy().rename(columns={"x": name}), "y").model
    with pytest.raises(mh.InputError, match="has no column"):
        model.predict(easy().rename(columns={"x": other}))
    assert len(model.predict(easy().rename(columns={"x": f" {name.upper().replace(' ', '_')}"}))) == 400


def test_labels_come_back_as_given_and_in_numpys_order():
    table = plants(300).replace({"kind": {"ant fern": " ant", "rosé": "Zebra", "zebra grass": "b10"}})
    model = mh.train(table, "kind").model
    assert model.classes == np.unique(table.kind).tolist()
    assert (model.predict(table) == table.kind).mean() > 0.85
    assert log_loss(table.kind, model.predict_proba(table)) == pytest.approx(
        mh.evaluate(model, table)["log_loss"], 1e-4
    )


@pytest.mark.parametrize("labels", [(1, 2), (0.5, 1.5)])
def test_na_among_numbers_is_no_label_on_any_path(labels):
    table = easy().assign(y=lambda rows: pd.Series(np.array(labels)[rows.y], dtype=object).mask(rows.index < 9, "NA"))
    table.to_csv("t.csv", index=False)
    features, as_nan = table[["x"]].to_numpy(), table.y.replace("NA", np.nan).astype(float)
    for data in ((table, "y"), ("t.csv", "y"), (features, table.y.tolist()), (features, np.ma.masked_invalid(as_nan))):
        made = mh.train(*data)
        assert (made.model.classes, sum(made.metrics["rows"].values())) == (list(labels), 391)
        assert mh.evaluate(made.model, *data)["unlabelled_rows"] == 9


def test_tags_as_json_and_as_dicts_are_read_and_those_parted_by_spaces_are_asked_about():
    tags, table = [["café", 'a "b", c'], [], ["café"], ["it's 😀"]] * 5, easy(20)
    names = sorted({tag for row in tags for tag in row})
    dicts = [{name: float(name in row) for name in names} for row in tags]
    for given in (list(map(json.dumps, tags)), list(map(str, tags)), dicts):
        made = mh.train(table.assign(y=given), "y", method="multilabel", folds=2, l2=1.0)
        assert made.predictions.label.map(set).tolist() == list(map(set, tags))
    for given, words in ((["a b", "a", "b c", "c"] * 5, r"Part tags with \|"), (list(map(str, dicts)), "is a dict")):
        with pytest.raises(mh.InputError, match=words):
            mh.train(table.assign(y=given), "y", method="multilabel")


@pytest.mark.parametrize(
    ("change", "words"),
    [({"soil": "moon dust"}, "moon dust"), ({"soil": None}, "whole column"), ({"seeds": np.nan}, "whole column")],
)
def test_what_training_never_saw_is_warned_of(change, words):
    table = plants()
    table.loc[5, "soil"] = "gravel"
    model = mh.train(table, "kind", test_fraction=0).model
    with pytest.warns(mh.DataWarning, match=words):
        model.predict(table[:3].assign(**change))


def test_a_masked_cell_is_missing():
    table = easy()
    masked = np.ma.masked_greater(table[["x"]].to_numpy(), 3)
    model = mh.train(table, "y").model
    near(model.predict_proba(masked), model.predict_proba(table.mask(table > 3)), 0)
    with pytest.raises(mh.InputError, match="is nan"):
        mh.train(masked, table.y)


def test_any_frame_that_speaks_arrow_is_a_table():
    table = plants().sort_values("soil", ignore_index=True)
    expected, arrow = mh.train(table, "kind", l2=0.1).model.predict_proba(table), pa.Table.from_pandas(table)
    views = arrow.cast(
        pa.schema([(one.name, pa.string_view() if "string" in str(one.type) else one.type) for one in arrow.schema])
    )
    table.to_parquet("parts", partition_cols=["soil"], index=False)
    polars = pl.from_arrow(arrow)
    for rows in (views, polars, polars.lazy(), polars.cast({"soil": pl.Categorical}), "parts"):
        near(mh.train(rows, "kind", l2=0.1).model.predict_proba(rows), expected, 2e-3)
    near(mh.train(polars.drop("kind"), polars["kind"], l2=0.1).model.predict_proba(polars), expected, 1e-6)
    texts = pl.Series([f"a {kind} of {row % 7}" for row, kind in enumerate(table.kind)])
    assert mh.train(texts, polars["kind"]).model.predict(texts).tolist() == table.kind.tolist()


@pytest.mark.parametrize(
    ("words", "capitals"),
    [("kırmızı ılık iyi izin", "KIRMIZI ILIK İYİ İZİN"), ("süß groß weiß fuß", "SÜSS GROSS WEISS FUSS")],
)
def test_capitals_read_as_lower_case(words, capitals):
    texts = [f"{words.split()[row % 4]} {row}" for row in range(80)]
    model = mh.train(texts, np.arange(80) % 4).model
    near(model.predict_proba(capitals.split()), model.predict_proba(words.split()), 0)


def test_numbers_beside_words_in_a_sheet_stay_the_numbers_that_they_are():
    cells = [1.234, 2.345, "3,5", "4,5", "unknown"] * 8
    pd.DataFrame({"x": cells, "y": [0, 1] * 20}).to_excel("t.xlsx", index=False)
    assert mh.train("t.xlsx", "y").model.inputs.columns[0].seen == (1.234, 4.5)


def test_values_beside_several_frames_run_through_all():
    table = easy()
    whole, parts = (
        mh.train(data, table.y.tolist(), l2=0.1) for data in (table[["x"]], [table[:150][["x"]], table[150:][["x"]]])
    )
    near(parts.predictions.p_label.to_numpy(), whole.predictions.p_label.to_numpy(), 1e-6)


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        ([f"[{row}, 0.5]" for row in range(39)] + ["error"], "row 39.* is no vector"),
        ([[1, 2]] * 39 + [[1, 2, 3]], "row 39.* has 3 numbers, not 2"),
        (["$1.5", "€2.5"] * 20, r"the units '\$', '€'"),
        (["12.5%", "12.5"] * 20, "the units '%', 'none'"),
    ],
)
def test_cells_that_cannot_be_one_column_are_named(cells, words):
    with pytest.raises(mh.InputError, match=words):
        mh.train(easy(40).assign(odd=cells), "y")


@pytest.mark.parametrize("name", ["id", "RowNumber", "customerid"])
def test_an_id_stays_one_though_a_row_stands_twice(name):
    table = easy().sort_values("y").assign(**{name: np.arange(400)}).sample(frac=1, random_state=0)
    assert mh.train(pd.concat([table, table[:1]]), "y").model.inputs.names == ["x"]


def test_labels_in_another_order_than_their_rows_are_warned_of():
    with pytest.warns(mh.DataWarning, match="matched by position"):
        mh.train(easy()[["x"]].sample(frac=1, random_state=0), easy().y)
