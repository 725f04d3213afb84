"""A tiny corpus for a head that predicts the next word, and the splitting of text into its words."""

import re
from importlib.resources import files

import torch

from manyheads.data.dataset import Dataset, Split
from manyheads.errors import InputError
from manyheads.preprocessing.inputs import TokenInputs

FULL_STOP = "."  # it ends each sentence, and also fills the context before the first word


def words_of(text: str) -> list[str]:
    return re.findall(r"\w+|[^\w\s]", text.lower())


def tokens(context: int = 3) -> Dataset:
    """Each word with the few before it. A sentence stays whole, in training or in test.

    Args:
        context: How many words there are in a row, as indices into the classes.

    Examples:
        >>> from manyheads.data import tokens
        >>> tokens().train.features.shape[1:]
        torch.Size([3])
    """
    if not isinstance(context, int) or not 1 <= context <= 64:
        raise InputError(f"data.context is {context!r}; give a number of words from 1 to 64.")
    corpus = files("manyheads.data").joinpath("corpus.txt").read_text(encoding="utf-8")
    vocabulary = sorted(set(words_of(corpus)))
    sentences = [
        [vocabulary.index(word) for word in [FULL_STOP] * context + words_of(line)] for line in corpus.splitlines()
    ]
    windows = [torch.tensor(sentence).unfold(0, context + 1, 1) for sentence in sentences]
    groups = torch.arange(len(windows)).repeat_interleave(torch.tensor([len(part) for part in windows]))
    rows = torch.cat(windows)
    train = Split(rows[:, :-1], rows[:, -1], groups=groups)
    return Dataset(vocabulary, train, test_fraction=0.1, name="tokens", inputs=TokenInputs(context, len(vocabulary)))
