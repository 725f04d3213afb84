"""The built-in data sets, and what a data set is made of."""

from manyheads.data.dataset import Dataset, Split
from manyheads.data.mnist import mnist
from manyheads.data.tokens import tokens
from manyheads.data.toy import toy2d, toy2d_tags

__all__ = ["Dataset", "Split", "mnist", "tokens", "toy2d", "toy2d_tags"]
