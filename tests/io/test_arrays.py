import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from helpers import near, run
from sklearn.datasets import dump_svmlight_file

import manyheads as mh
from manyheads.io import arrays as array_files

pytestmark = [pytest.mark.usefixtures("in_tmp"), pytest.mark.filterwarnings("ignore::manyheads.DataWarning")]
FEATURES = (np.random.default_rng(0).normal(size=(12, 4)).round(1) * (np.arange(48).reshape(12, 4) % 5 > 0)).astype(
    "f4"
)
TARGET = np.arange(12) % 2


def read(data, target=None, **options):
    return mh.train(data, target, test_fraction=0, folds=2, l2=1.0, fit={"tol": 1e-9}, **options)


@pytest.mark.parametrize("name", ["a.npz", "a.safetensors", "a.npy", "one.svm", "zero.txt"])
def test_each_format_whole_and_in_batches(name, monkeypatch):
    np.savez_compressed("a.npz", features=FEATURES, target=TARGET, classes=["zebra", "ant"])
    safetensors.numpy.save_file(
        {"features": FEATURES, "target": TARGET}, "a.safetensors", {"classes": json.dumps(["zebra", "ant"])}
    )
    np.save("a.npy", FEATURES)
    np.save("y.npy", np.array(["no", "yes"])[TARGET])
    dump_svmlight_file(FEATURES, 2 * TARGET - 1, "one.svm", zero_based=False)
    dump_svmlight_file(FEATURES, 2 * TARGET - 1, "zero.txt", zero_based=True)

    made, expected = read(name, "y.npy" if name == "a.npy" else None), read(FEATURES, TARGET)
    classes = {"a.npy": ["no", "yes"], "one.svm": [-1, 1], "zero.txt": [-1, 1]}.get(name, ["zebra", "ant"])
    assert made.predictions.label.tolist() == [classes[index] for index in TARGET]
    near(made.model.head.weight, expected.model.head.weight, 1e-4)

    monkeypatch.setattr(array_files, "_BATCH_NUMBERS", 20)
    monkeypatch.setattr(array_files, "_BATCH_LINES", 5)
    made.model.save("model")
    run("predict", "model=model", f"input={name}", "output=out.csv")
    near(pd.read_csv("out.csv").filter(like="p_").to_numpy(), made.model.predict_proba(FEATURES), 1e-6)


def test_libsvm_with_several_labels_and_a_wider_test_file():
    Path("a.svm").write_text("1,3 1:0.5\n 2:1\n3 1:2 2:1\n")
    Path("b.svm").write_text("1 1:7 9:1\n")
    made = read("a.svm", method="multilabel", test="b.svm")
    assert made.predictions.label.tolist() == [[1, 3], [], [3], [1]]
    ((first, second),) = made.model.predict_proba([[7.0, 0]])
    assert made.predictions.p_label.iloc[-1] == pytest.approx(first * (1 - second), rel=1e-4)
    with pytest.raises(mh.InputError, match=r"row 0.* has 2 labels; use method=multilabel"):
        read("a.svm")


def test_libsvm_after_a_line_of_counts():
    Path("a.txt").write_text("3 2 4\n1,3 1:0.5\n1 2:1\n3 1:2 2:1\n")
    expected = read(np.array([[0.5, 0], [0, 1], [2, 1]]), [[1, 3], [1], [3]], method="multilabel")
    near(read("a.txt", method="multilabel").model.head.weight, expected.model.head.weight, 1e-3)


def test_one_huge_libsvm_index_is_refused():
    Path("a.svm").write_text("1 1:1\n0 2:1\n" * 100 + "1 60000000:1\n")
    with pytest.raises(mh.InputError, match="index 60,000,000"):
        read("a.svm")


def test_classes_in_another_order_are_matched_by_name():
    np.savez("a.npz", features=FEATURES, target=TARGET, classes=["zebra", "ant"])
    np.savez("b.npz", features=FEATURES, target=1 - TARGET, classes=["ant", "zebra"])
    assert mh.train("a.npz", validation="b.npz", test_fraction=0).predictions.label.tolist() == ["zebra", "ant"] * 6


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"features": np.where(np.arange(12)[:, None] == 5, np.nan, FEATURES)}, r"a\.npz: row 5, column 0 .* is nan"),
        ({"target": TARGET + 1, "classes": ["a", "b"]}, "holds 2; give indices of its 2 classes"),
        ({"target": TARGET[:5]}, "target has 5 values for 12 rows"),
        ({"target": np.eye(2)[TARGET]}, "use method=multilabel"),
        ({"features": FEATURES[:, 0]}, r"shape \(12,\)"),
        ({"target": TARGET.astype(object)}, "never unpickled"),
        ({"target": None}, "no array named 'target'"),
    ],
)
def test_bad_arrays_are_named(arrays, words):
    arrays = {"features": FEATURES, "target": TARGET} | arrays
    np.savez("a.npz", **{name: values for name, values in arrays.items() if values is not None})
    with pytest.raises(mh.InputError, match=words):
        read("a.npz")


@pytest.mark.parametrize(
    "name", ["a.npz", "a.npy", "a.safetensors", "a.parquet", "a.xlsx", "a.csv.gz", "a.svm", "a.pkl"]
)
def test_a_file_that_is_not_what_it_says(name):
    Path(name).write_bytes(b"PK\x03\x04 and then nothing")
    np.save("y.npy", TARGET)
    with pytest.raises(mh.InputError, match=name):
        read(name, target=None if name == "a.svm" else "y.npy")
