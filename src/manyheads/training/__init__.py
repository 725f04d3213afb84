"""Gradient training with Lightning."""

from manyheads.training.data import DataModule
from manyheads.training.module import ClassifierModule
from manyheads.training.probe import LinearProbe
from manyheads.training.schedule import warm_cosine

__all__ = ["ClassifierModule", "DataModule", "LinearProbe", "warm_cosine"]
