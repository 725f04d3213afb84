"""The problems of the fit benchmark, and their objective by the formula. See docs/benchmarks.md for the data."""

import functools
import itertools
import os
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import log_softmax
from sklearn import datasets
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import manyheads as mh
from manyheads.data.mnist import mnist


class Problem(NamedTuple):
    data: str
    method: str
    c: float

    @property
    def features(self):
        return load(self.data)[0]

    @property
    def target(self):
        return load(self.data)[1]

    @property
    def classes(self):
        return self.target.shape[1] if self.target.ndim == 2 else int(self.target.max()) + 1

    @property
    def is_binary(self):
        return self.method == "softmax" and self.classes == 2

    @property
    def is_wrapped(self):
        """Whether the peer fits it as several binary models."""
        return self.method != "softmax"

    @property
    def l2(self):
        return (2 if self.is_binary else 1) / (self.c * len(self.target))

    def head(self):
        return mh.METHODS[self.method](self.features.shape[1], self.classes)

    def objective(self, weight, bias, l2=None):
        """In float64, for either side's solution."""
        weight, bias, target = np.asarray(weight, dtype=float), np.asarray(bias, dtype=float), self.target
        scores = self.features @ weight.T + bias
        if self.method == "softmax":
            loss = -log_softmax(scores, 1)[np.arange(len(target)), target].sum()
        elif self.method == "ovo":
            pairs = zip(itertools.combinations(range(self.classes), 2), scores.T, strict=True)
            loss = sum(
                np.logaddexp(0, -own[target == a]).sum() + np.logaddexp(0, own[target == b]).sum()
                for (a, b), own in pairs
            )
        else:
            present = target if target.ndim == 2 else np.eye(len(bias))[target]
            loss = np.logaddexp(0, np.where(present, -scores, scores)).sum()
        return loss / len(target) + (self.l2 if l2 is None else l2) / 2 * np.square(weight).sum()


# The range of shapes that people fit. The README's figures are of these.
SHAPES = {
    "cancer": Problem("cancer", "softmax", 1),
    "digits": Problem("digits", "softmax", 1),
    "banking77-few": Problem("banking77-few", "softmax", 100),
    "goemotions-binary": Problem("goemotions-last", "softmax", 10),
    "adult": Problem("adult", "softmax", 1),
    "tall": Problem("tall", "softmax", 1),
    "reuters-binary": Problem("reuters-acq", "softmax", 30),
    "reuters": Problem("reuters", "multilabel", 30),
    "banking77": Problem("banking77", "softmax", 100),
    "mnist": Problem("mnist", "softmax", 1),
}
OTHER_HEADS = {
    "mnist-ovr": Problem("mnist", "ovr", 1),
    "mnist-ovo": Problem("mnist", "ovo", 1),
    "banking77-ovr": Problem("banking77", "ovr", 100),
    "banking77-ovo": Problem("banking77", "ovo", 100),
    "goemotions": Problem("goemotions", "multilabel", 10),
    "tfidf": Problem("tfidf", "softmax", 10),
    "tfidf-ovr": Problem("tfidf", "ovr", 10),
}
OTHER_ARRAYS = {
    "wide": Problem("wide", "softmax", 1),
    "wide-binary": Problem("wide-binary", "softmax", 1),
    "adult-by-column": Problem("adult by column", "softmax", 1),
    "adult-float64": Problem("adult float64", "softmax", 1),
    "banking77-float64": Problem("banking77 float64", "softmax", 100),
}
PROBLEMS = SHAPES | OTHER_HEADS | OTHER_ARRAYS


def folder():
    if "MANYHEADS_DATA" not in os.environ:
        sys.exit("Set MANYHEADS_DATA to the folder of data that docs/benchmarks.md describes.")
    return Path(os.environ["MANYHEADS_DATA"])


def embeddings(name, part="train"):
    arrays = np.load(folder() / name / f"{part}.npz")
    return arrays["features"], arrays["target"]


def standardised(loader):
    features, target = loader(return_X_y=True)
    return StandardScaler().fit_transform(features), target


def first_rows_of_each_class(features, target, count=8):
    rows = pd.Series(target).groupby(target).head(count).index
    return features[rows], target[rows]


def last_label(features, target):
    return features, target[:, -1]


def adult():
    table = pd.read_csv(folder() / "adult" / "train.csv.gz", skipinitialspace=True)
    columns = make_column_transformer(
        (StandardScaler(), make_column_selector(dtype_include="number")),
        remainder=OneHotEncoder(sparse_output=False),
    )
    return columns.fit_transform(table.iloc[:, :-1]), table.iloc[:, -1].factorize()[0]


def reuters(topic=None):
    table = pd.read_parquet(folder() / "reuters" / "train.parquet")
    topics = table["topics"].str.get_dummies("|")
    return TfidfVectorizer(sublinear_tf=True).fit_transform(table["text"]), np.asarray(topics.get(topic, topics))


def banking77_words():
    table = pd.read_csv(folder() / "banking77" / "train.csv")
    return TfidfVectorizer(ngram_range=(1, 2)).fit_transform(table.text), table.category.factorize()[0]


def mnist_pixels():
    train = mnist(str(folder() / "mnist")).train
    return train.features.numpy(), train.target.numpy()


LOADERS = {
    "cancer": lambda: standardised(datasets.load_breast_cancer),
    "digits": lambda: standardised(datasets.load_digits),
    "banking77": lambda: embeddings("banking77"),
    "banking77-few": lambda: first_rows_of_each_class(*embeddings("banking77")),
    "goemotions": lambda: embeddings("goemotions"),
    "goemotions-last": lambda: last_label(*embeddings("goemotions")),
    "adult": adult,
    "tall": lambda: datasets.make_classification(1_000_000, 50, random_state=0),
    "wide": lambda: datasets.make_classification(300, 30_000, n_informative=50, n_classes=4, random_state=0),
    "wide-binary": lambda: datasets.make_classification(300, 30_000, n_informative=50, random_state=0),
    "reuters": reuters,
    "reuters-acq": lambda: reuters("acq"),
    "tfidf": banking77_words,
    "mnist": mnist_pixels,
}


@functools.cache
def load(data):
    """float32 features in rows, unless the name goes on to say otherwise, and an integer target."""
    name, _, form = data.partition(" ")
    features, target = LOADERS[name]()
    features = features.astype(np.float64 if form == "float64" else np.float32)
    if isinstance(features, np.ndarray):
        features = np.asarray(features, order="F" if form == "by column" else "C")
    return features, target.astype(np.int64)
