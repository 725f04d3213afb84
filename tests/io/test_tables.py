import csv
import gzip
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import near, plants

import manyheads as mh
from manyheads.io import delimited

pytestmark = [pytest.mark.usefixtures("in_tmp"), pytest.mark.filterwarnings("ignore::manyheads.DataWarning")]
LABELS = {"method": "multilabel"}
FRAME = plants()
CLEAN = FRAME.to_csv(index=False)
HEADER, *LINES = CLEAN.splitlines()


def read(content, name="t.csv", target="kind", **options):
    """A linear run in which every row trains, and is among the predictions."""
    options = {"curves": False, "pairs": 0} | options
    if content is not None:
        content = content.to_csv(index=False) if isinstance(content, pd.DataFrame) else content
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return mh.train(name, target, **{"test_fraction": 0, "folds": 2, "l2": 1.0} | options)


def features(made, name="t.csv"):
    return made.model.inputs.encode(name).take().to_dense()


def outcomes(*given, **options):
    return read(*given, **options).metrics["columns"]


def first_column(*given, **options):
    return read(*given, **options).model.inputs.columns[0]


def dated(form):
    return FRAME.assign(sown=pd.to_datetime(FRAME.sown).dt.strftime(form))


def assert_as_clean(made):
    clean = read(CLEAN, "clean.csv")
    assert made.model.classes == ["ant fern", "rosé", "zebra grass"]
    assert made.predictions.label.tolist() == FRAME.kind.tolist()
    near(made.predictions.p_label.to_numpy(), clean.predictions.p_label.to_numpy(), 1e-5)
    near(made.model.coefficients().to_numpy(), clean.model.coefficients().to_numpy(), 1e-5)


def test_the_encoding_is_the_plain_formula():
    encoded = features(made := read(CLEAN))
    numbers = np.column_stack([FRAME["Height (cm)"], FRAME.seeds, pd.to_datetime(FRAME.sown).dt.day_of_year])
    near(encoded[:, [0, 1, 5]], (numbers - numbers.mean(0)) / numbers.std(0), 1e-6)
    near(encoded[:, 2:5], FRAME.soil.to_numpy()[:, None] == np.array(made.model.inputs.columns[2].values), 0)


SPELLINGS = {
    "semicolons and decimal commas": FRAME.to_csv(index=False, sep=";", decimal=","),
    "tabs": FRAME.to_csv(index=False, sep="\t"),
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "cp1252": CLEAN.encode("cp1252"),
    "separate accents": unicodedata.normalize("NFD", CLEAN),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "title": "Plants of 2024,,\nTarget:,kind\n\n" + CLEAN,
    "fence": f"```csv\n{CLEAN}```",
    "empty rows": "\n".join([HEADER, "", *LINES[:9], "  ", ",,,,", *LINES[9:], ",,,,", ""]),
    "padded, upper-case header": "\n".join([HEADER.upper().replace(",", " , "), *LINES]),
    "rows ending in a comma": "\n".join([HEADER, *(line + "," for line in LINES)]),
    "header repeated": "\n".join([HEADER, *LINES[:9], HEADER, *LINES[9:]]),
    "units and totals with no label": "\n".join([HEADER, ",cm,pieces,,", *LINES, ",1170.5,220000,Total,"]),
    "spaces, as R writes": FRAME.to_csv(sep=" ", quoting=csv.QUOTE_NONNUMERIC).removeprefix('"" '),
    "bars": FRAME.to_csv(index=False, sep="|"),
    "a unit in each cell": FRAME.assign(seeds=FRAME.seeds.map("{} kg".format)),
    "a named time zone": FRAME.assign(sown=(pd.to_datetime(FRAME.sown) - pd.Timedelta("4h")).dt.strftime("%F %T EDT")),
    "thousands": FRAME.assign(seeds=FRAME.seeds.map("{:,}".format)),
    "German thousands": FRAME.assign(seeds=FRAME.seeds.map("{:,}".format).str.replace(",", ".")).to_csv(
        index=False, sep=";", decimal=","
    ),
    "currency": FRAME.assign(seeds=FRAME.seeds.map("${:,.2f}".format)),
    "a slip in a category": CLEAN.replace("clay", " Clay. ", 1),
    "day first": dated("%d/%m/%Y"),
    "month first": dated("%m/%d/%y"),
    "dots": dated("%d.%m.%Y 00:00"),
    "month names": dated("%d %b %Y"),
    "time zone": dated("%Y-%m-%dT02:00:00+02:00"),
    "index column": FRAME.to_csv(),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_files_as_people_save_them(spelling):
    assert_as_clean(read(SPELLINGS[spelling]))


@pytest.mark.parametrize("name", ["t.TSV.gz", "t.parquet", "t.xlsx", "t.txt", "t.jsonl"])
def test_other_formats(name):
    typed = FRAME.assign(sown=pd.to_datetime(FRAME.sown), soil=FRAME.soil.astype("category"))
    if name == "t.parquet":
        typed.to_parquet(name)
    elif name == "t.jsonl":
        FRAME.to_json(name, orient="records", lines=True)
    elif name == "t.xlsx":
        with pd.ExcelWriter(name) as book:
            pd.DataFrame({"note": ["see the next sheet"]}).to_excel(book, sheet_name="about")
            typed.to_excel(book, sheet_name="plants", index=False, startrow=2)
    content = {"t.TSV.gz": gzip.compress(SPELLINGS["tabs"].encode()), "t.txt": CLEAN}.get(name)
    assert_as_clean(read(content, name))


def test_batches_join_up(monkeypatch):
    frame = plants(301).replace("loam", "loam\nand peat")
    whole = features(read(frame))
    monkeypatch.setattr(delimited, "BATCH_CELLS", 1)
    monkeypatch.setattr(delimited, "FEWEST_BATCH_ROWS", 50)
    near(features(read(frame)), whole, 0)


AMBIGUOUS_NUMBERS = "kind;mass\n" + "a;1.234\nb;2.500\n" * 5
AMBIGUOUS_DATES = "kind,sown\n" + "a,01/01/2024\nb,01/02/2024\n" * 5


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (AMBIGUOUS_NUMBERS, r"t\.csv, line 2, column 'mass': '1\.234' .* decimal='.' or decimal=','"),
        (AMBIGUOUS_DATES, r"t\.csv, line 3, column 'sown': '01/02/2024' .* dates='day-first'"),
        ("kind,sown\na,13/01/2024\nb,14/01/2024\nb,01/15/2024\n", "line 4.* is not day-first"),
        (CLEAN + "rosé,1,2", "line 92 has 3 cells, but the table has 5 columns"),
        (CLEAN + "rosé,1,2,sand, wet,2024-01-01", "line 92 has 6 cells"),
        ('x,kind\n1,a\n2,"b\n3,a\n', "line 3: a quote is out of place"),
        ("kind,x,x\na,1,2\nb,2,1\n", "columns 2 and 3 are both named"),
        (CLEAN.replace("kind", "sort"), "no column 'kind'. Its columns are 'sort', 'Height"),
        (CLEAN + "Total,1170.5,220000,,", "line 92 seems to give totals"),
        ("\n".join([HEADER, "name,cm,pieces,,", *LINES]), "line 2 seems to give units"),
        ("\n".join([HEADER, "What is it?,How tall?,How many?,,", "q1,q2,q3,,", *LINES]), "line 2 seems to give units"),
        ("x,kind\n" + "".join(f"{i / 7},{i % 2},ann\n" for i in range(30)), "line 2 has 3 cells"),
        ("id,x,kind\n#1,1,a\n#2,3\n#3,0,b\n", "line 3 has 2 cells"),
        ("\n".join([LINES[0], HEADER, *LINES]), "could be a row of data"),
        ("@relation t\n@attribute kind {a,b}\n@data\na\nb\n", "ARFF format"),
        ("__label__a one thing\n__label__b another, thing\n", "fastText format"),
        pytest.param("kind,x\na," + "1" * 17 * 2**20, "line 2 is past the limit of 16 MiB", id="a huge cell"),
        (HEADER, "no rows"),
        ("\n\n", "is empty"),
        ("kind,text\n" + "".join(f"{i % 2},note-{i}\n" for i in range(50)), "no column that can be a feature"),
        ("kind,x\n" + "".join(f"{i / 7},{i % 5}\n" for i in range(200)), "like an identifier or a measurement"),
    ],
)
def test_what_is_ambiguous_or_broken_is_named(content, words):
    with pytest.raises(mh.InputError, match=words):
        read(content)


def test_the_user_can_settle_what_is_ambiguous():
    assert [first_column(AMBIGUOUS_NUMBERS, decimal=mark).mean for mark in ".,"] == pytest.approx([1.867, 1867])
    assert [
        first_column(AMBIGUOUS_DATES, dates=order).scale for order in ("day-first", "month-first")
    ] == pytest.approx([15.5, 0.5])
    content = "kind,x\n企鹅,1\nb,2\n".encode("gbk")
    assert read(content, encoding="gbk").model.classes == ["b", "企鹅"]
    with pytest.raises(mh.InputError, match="line 2 is not utf-8"):
        read(content, encoding="utf-8")


def test_labels_are_text_as_typed_and_a_row_without_one_is_left_out():
    made = read("kind,x\nNA,1\n007,2\n1.10,3\nNone,4\n,5\n7,6\n1.1,7\n10,8\n")
    assert made.model.classes == ["007", "1.1", "1.10", "10", "7", "NA", "None"]
    assert made.predictions.label.tolist() == ["NA", "007", "1.10", "None", "7", "1.1", "10"]
    assert "1 rows that have no label, the first at line 6" in made.metrics["notes"][1]


def test_what_each_column_becomes():
    frame = plants(300).astype({"seeds": object})
    frame.loc[5, "seeds"], frame.loc[:20, "Height (cm)"] = "about 12", np.nan
    frame = frame.assign(code=[f"P-{i}" for i in range(300)], row=range(300), site="x", note=None)
    with pytest.warns(mh.DataWarning, match="line 7, column 'seeds': 'about 12' is not a number"):
        made = read(frame)
    assert {name: outcome[:20] for name, outcome in made.metrics["columns"].items()} == {
        "Height (cm)": "number, 21 missing f",
        "seeds": "number, 1 missing fi",
        "soil": "3 categories: " + repr(frame.soil.mode()[0])[:6],
        "sown": "date",
        "code": "left out: an identif",
        "row": "left out: a row numb",
        "site": "left out: constant",
        "note": "left out: empty",
    }
    near(features(made)[0, :2], [0, 1], 0)


def test_many_categories_stay_sparse_and_those_that_repeat_are_kept():
    rows = np.arange(9000)
    frame = pd.DataFrame(
        {"kind": rows % 2, "town": [f"t{i % 500}" for i in rows], "customer": [f"c{i % 6000}" for i in rows]}
    )
    encoded = read(frame).model.inputs.encode(frame)
    assert (encoded.sparse, encoded.width) == (True, 500 + 3000)


def test_test_rows_do_not_steer_the_encoding():
    before = read(FRAME, test_fraction=0.2)
    frame, tested = FRAME.copy(), before.predictions.query("split == 'test'")
    frame.loc[tested.index, ["Height (cm)", "soil"]] = 1e6, "moon dust"
    with pytest.warns(mh.DataWarning, match="moon dust|far outside"):
        after = read(frame, test_fraction=0.2)
    assert after.model.inputs == before.model.inputs
    near(after.model.head.weight, before.model.head.weight, 0)
    assert tested.label.value_counts().tolist() == [6, 6, 6]


def test_columns_weights_and_groups():
    frame = FRAME.assign(bed=np.arange(90) // 6)
    made = read(frame, weight="SEEDS", group="bed", drop=["sown"], test_fraction=0.2)
    assert list(made.metrics["columns"]) == ["Height (cm)", "soil"]
    assert made.predictions.weight.tolist() == frame.seeds.tolist()
    assert made.predictions.split.groupby(frame.bed).nunique().max() == 1
    assert list(outcomes(frame, columns="height cm")) == ["Height (cm)"]
    with pytest.raises(mh.InputError, match=r"line 2, column 'soil'.* is not a weight"):
        read(frame, weight="soil")


@pytest.mark.parametrize("form", ["columns", "bars", "commas", "python", "parquet"])
def test_every_form_of_several_labels(form):
    tags, frame = [["a", "b c"], [], ["b c"], ["a"]], pd.DataFrame({"x": [1, 5, 2, 9]})
    if form == "columns":
        made = read(
            frame.assign(**{"a": [1, 0, 0, 1], "b c": ["yes", "no", "TRUE", "0.0"]}),
            target=["a", "b c"],
            **LABELS,
        )
    elif form == "parquet":
        frame.assign(kind=tags).to_parquet("t.parquet")
        made = read(None, "t.parquet", **LABELS)
    else:
        made = read(
            frame.assign(kind=list(map({"bars": "|".join, "commas": ", ".join, "python": str}[form], tags))),
            **LABELS,
        )
    assert made.model.classes == ["a", "b c"]
    assert made.predictions.label.tolist() == tags


def test_a_parquet_column_of_vectors_is_a_block_of_features():
    vectors = torch.randn(90, 7)
    FRAME[["kind"]].assign(embedding=vectors.tolist()).to_parquet("t.parquet")
    near(features(read(None, "t.parquet"), "t.parquet"), vectors, 0)


def test_other_files_share_the_training_files_classes():
    FRAME.assign(kind=FRAME.kind.str.upper()).iloc[1:3, ::-1].to_csv("test.csv", index=False, sep=";")
    made = read(FRAME, test="test.csv")
    tested = made.predictions.query("split == 'test'")
    assert tested.label.tolist() == ["ant fern", "rosé"]
    near(tested.p_label.to_numpy(), made.model.predict_proba(FRAME[1:3]).diagonal(), 1e-6)
    FRAME.assign(kind=1).to_csv("test.csv", index=False)
    with pytest.raises(mh.InputError, match="Make them agree"):
        read(FRAME, test="test.csv")


@pytest.mark.parametrize("name", ["t.csv", "t.xlsx"])
def test_another_columns_commas_do_not_turn_points_into_thousands(name):
    frame = pd.DataFrame(
        {"kind": list("abab"), "mass": [1.734, 2.125, 3.001, 1.144], "sizes": ["1,2", "2,5", "1,2", "3,4"]}
    )
    (frame.to_csv if name == "t.csv" else frame.to_excel)(name, index=False)
    assert first_column(None, name).mean == pytest.approx(2.001)


@pytest.mark.parametrize(
    ("cells", "mean"),
    [
        (["(24.5)", "$4.5", "-$10"], -10),
        (["USD 1.5", "USD 2.5"], 2),
        (["R$ 1,5", "R$ 2,5"], 2),
        (["14,05,000", "5,000.00"], 705_000),
        (["0.979-", "1.021"], 0.021),
        (["1 days 00:00:01", "0 days 00:00:01"], 43_201),
        (["TRUE", "false", "1", "True"], 0.75),
        (["12%", "14 %"], 0.13),
        (["06:00", "6:00 pm", "12:00:00"], 0.5),
        (["1970-01", "1970-03"], 29.5),
        (["12/31/69", "1/2/70", "12/31/68", "1/1/71"], -0.25),
    ],
)
def test_other_spellings_of_a_quantity(cells, mean):
    assert first_column(pd.DataFrame({"kind": ["a", "b"] * len(cells), "x": cells * 2})).mean == pytest.approx(mean)


def test_an_index_with_repeats_is_no_feature():
    assert outcomes(pd.concat([FRAME, FRAME[:40]]).to_csv())["column 1"] == "left out: a row number"


def test_tags_are_split_as_in_the_training_file():
    pd.DataFrame({"kind": ["Food, drink"], "x": [1]}).to_csv("test.csv", index=False)
    made = read(pd.DataFrame({"kind": ["Food, drink|b", "b"], "x": [1, 2]}), test="test.csv", **LABELS)
    assert ({*made.model.classes}, made.predictions.label.iloc[-1]) == ({"b", "Food, drink"}, ["Food, drink"])


def test_numpy_arrays_of_tags_lists_of_0_and_1_and_a_single_label():
    frame = pd.DataFrame({"x": [1, 5]})
    assert read(frame.assign(kind=[np.array(["p", "q r"]), np.array(["p"])]), **LABELS).model.classes == ["p", "q r"]
    assert read(frame.assign(kind=[0, 1]), **LABELS).predictions.label.tolist() == [[], ["kind"]]
    frame.assign(kind=[[0, 1, 1], [1, 0, 0]]).to_parquet("t.parquet")
    assert read(None, "t.parquet", **LABELS).predictions.label.tolist() == [[1, 2], [0]]


@pytest.mark.parametrize("printed", [list, tuple, np.array, lambda row: "{" + ",".join(map(str, row)) + "}"])
def test_printed_collections_of_tags_and_of_0_and_1(printed):
    frame, tags = pd.DataFrame({"x": [1, 5]}), [["q", "r"], ["p"]]
    for rows, expected in (([[0, 1, 1], [1, 0, 0]], [[1, 2], [0]]), (tags, tags)):
        made = read(frame.assign(kind=[str(printed(row)) for row in rows]), **LABELS)
        assert made.predictions.label.tolist() == expected


def test_a_test_set_that_cannot_be_had_is_not_passed_over_in_silence():
    with pytest.warns(mh.DataWarning, match="too few groups"):
        read(FRAME.assign(site=np.arange(90) // 45), group="site", test_fraction=0.2)
    with pytest.raises(mh.InputError, match="is the training file"):
        read(FRAME, test="./t.csv")


@pytest.mark.parametrize("columns", [["x", "spam"], ["spam", "x", "soil"]])
def test_a_target_named_like_one_of_its_values(columns):
    frame = FRAME.assign(x=FRAME["Height (cm)"], spam=["spam", "ham", "ham"] * 30)[columns]
    assert read(frame.to_csv(), target="spam").predictions.label.tolist() == frame.spam.tolist()


@pytest.mark.parametrize("target", ["3", "rosé", "zebra grass", "kind"])
@pytest.mark.parametrize("first", [0, 7])
def test_a_row_of_data_is_never_taken_for_a_missing_header(target, first):
    frame = FRAME[["Height (cm)", "seeds", "kind"]].copy()
    frame.loc[first, "seeds"] = 3
    with pytest.raises(mh.InputError, match=r"seems to have no header.*Give header=False"):
        read(frame.to_csv(index=False, header=False), target=target)
    made = read(None, target="3", header=False)
    assert (len(made.model.classes), len(made.predictions), list(made.metrics["columns"])) == (3, 90, ["1", "2"])


def test_a_header_of_numbers_is_read_where_it_is_certain_or_the_user_says_so():
    numbers = FRAME[["Height (cm)", "seeds"]].assign(kind=np.arange(90) % 2)
    assert len(read(numbers.set_axis([2023, 2024, "kind"], axis=1)).predictions) == 90
    assert len(read(numbers.set_axis([0, 1, 2], axis=1), target="2").predictions) == 90
    with pytest.raises(mh.InputError, match=r" header=True"):
        read(numbers.set_axis([2023, 2024, 2025], axis=1), target="2025")
    assert len(read(None, target="2025", header=True).predictions) == 90


def test_an_open_separator_is_asked_for():
    content = "".join(f"{row},5;{row % 2}\n" for row in range(30))
    with pytest.raises(mh.InputError, match=r"any of ',', ';'\. Give separator"):
        read(content, target="2", header=False)
    assert first_column(None, target="2", header=False, separator=";").mean == pytest.approx(15)


def test_stray_quotes_in_a_tsv_that_has_no_quoting():
    notes = ['"big', 'small"', '5" nail', "plain", '"so" to speak'] * 6
    content = "kind\tnote\tx\n" + "".join(f"{row % 2}\t{note}\t{row / 7}\n" for row, note in enumerate(notes))
    made = read(content, "t.tsv")
    assert (len(made.predictions), set(made.model.inputs.columns[0].values)) == (30, set(notes))


def test_a_broken_json_line_is_named():
    with pytest.raises(mh.InputError, match="line 3 is no JSON object"):
        read('{"kind": 1, "x": 2}\n\n{"kind": 0, "x"', "t.jsonl")


def test_a_stray_cell_in_a_far_corner_of_a_sheet():
    with pd.ExcelWriter("t.xlsx") as book:
        FRAME.to_excel(book, index=False)
        book.sheets["Sheet1"]["BZ1048576"] = "oops"
    with pytest.raises(mh.InputError, match="1,048,576 rows and 78 columns"):
        read(None, "t.xlsx")


@pytest.mark.parametrize(
    ("cells", "outcome"),
    [
        ([f"0{1000 + row % 12}" for row in range(120)], "number; also 12 categories"),
        (pd.Categorical([str(row % 12) for row in range(120)]), "12 categories"),
        ([f"PC {row}" if row % 4 == 0 else str(7919 * row % 1009) for row in range(120)], "number, 30 missing"),
        (["unknown" if row % 4 == 0 else str(row / 8) for row in range(120)], "number, 30 missing"),
        ([0.3, 0.1 + 0.2] * 60, "left out: constant"),
        (pd.to_timedelta(np.arange(120) % 50, "h"), "duration"),
        ([f"{row % 50} days" for row in range(120)], "duration"),
        (pd.Categorical(1000 + np.arange(120) % 12), "12 categories"),
        (["\\N" if row % 3 else str(row / 8) for row in range(120)], "number, 80 missing"),
        (pd.period_range("2020-01", periods=120, freq="M"), "date"),
    ],
)
def test_what_looks_like_a_number(cells, outcome):
    plants(120).assign(odd=cells).to_parquet("t.parquet")
    assert outcomes(None, "t.parquet")["odd"].startswith(outcome)


def test_the_user_can_name_categories():
    assert outcomes(FRAME.assign(zone=np.arange(90) % 7), categorical=["ZONE"])["zone"].startswith("7 categories")


def test_five_thousand_categories_are_used():
    rows = np.arange(200_000)
    frame = pd.DataFrame({"kind": rows % 2, "town": [f"t{i % 5000}" for i in rows]})
    made = read(frame, test_fraction=0.2)
    assert (made.metrics["features"], len(made.metrics["notes"])) == (5000, 1)


def test_a_rising_number_in_a_sorted_file_is_left_out_or_named():
    rising = np.random.default_rng(0).integers(1, 50, 90).cumsum()
    frame = FRAME.sort_values("kind")
    assert outcomes(frame.assign(userid=rising))["userid"] == "left out: a row number"
    assert outcomes(frame.assign(amount_paid=rising[np.arange(90) * 7 % 90]))["amount_paid"] == "number"
    rising[5] = rising[4]
    with pytest.warns(mh.DataWarning, match="sorted by their label, and 'ticket'.* leak"):
        read(frame.assign(ticket=rising))


def test_missing_labels_and_labels_that_look_alike():
    FRAME.assign(kind=[0.0, 1.0, np.nan] * 30).to_parquet("t.parquet")
    pq.write_table(pq.read_table("t.parquet").set_column(0, "kind", pa.array([0.0, 1.0, np.nan] * 30)), "t.parquet")
    made = read(None, "t.parquet")
    assert (made.model.classes, len(made.predictions)) == ([0, 1], 60)
    assert read(FRAME.assign(kind=["0", "1", "NA"] * 30)).model.classes == [0, 1]
    with pytest.warns(mh.DataWarning, match="'NA' is taken as a class"):
        read(FRAME.assign(kind=["EU", "ASIA", "NA"] * 30))
    with pytest.warns(mh.DataWarning, match="look alike"):
        read(FRAME.assign(kind=["stay", "go", "ｓｔａｙ"] * 30))


@pytest.mark.parametrize("digits", [0, 1])
def test_a_measurement_is_no_target(digits):
    frame = plants(300).assign(kind=np.random.default_rng(0).normal(300, 60, 300).round() / 10**digits)
    with pytest.raises(mh.InputError, match="not a column of classes"):
        read(frame)
    assert len(read(frame, categorical="kind").model.classes) == frame.kind.nunique()
