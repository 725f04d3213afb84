"""Every public name has a docstring with an example, and every example runs."""

import doctest
import importlib
import inspect
import re

import pytest
import torch
from helpers import ROOT

import manyheads as mh
from manyheads import data, huggingface, plots
from manyheads.estimator import HeadClassifier
from manyheads.training import ClassifierModule, DataModule

PUBLIC = [getattr(mh, name) for name in mh.__all__ if name != "METHODS"]
PUBLIC += [getattr(package, name) for package in (data, huggingface, plots) for name in package.__all__]
PUBLIC += [ClassifierModule, DataModule, HeadClassifier]
WITH_EXAMPLES = [file for file in sorted((ROOT / "src").rglob("*.py")) if ">>>" in file.read_text(encoding="utf-8")]


@pytest.mark.parametrize("thing", PUBLIC, ids=lambda thing: thing.__name__)
def test_a_public_name_explains_its_arguments_and_has_an_example(thing):
    assert ">>>" in thing.__doc__
    words = re.findall(r"\w+", thing.__doc__.partition("Examples:")[0])
    if inspect.isfunction(thing) and "all others" not in thing.__doc__:
        assert [name for name in inspect.signature(thing).parameters if name not in words] == []


@pytest.mark.parametrize("kind", [*mh.METHODS.values(), mh.Run], ids=lambda kind: kind.__name__)
def test_each_method_and_property_has_an_example(kind):
    names = [name for name in dir(kind) if not name.startswith("_") and not hasattr(torch.nn.Linear, name)]
    members = {name: inspect.getattr_static(kind, name) for name in names}
    routines = [name for name, member in members.items() if inspect.isroutine(member) or isinstance(member, property)]
    assert routines
    assert [name for name in routines if ">>>" not in (inspect.getdoc(getattr(kind, name)) or "")] == []


@pytest.mark.parametrize("file", WITH_EXAMPLES, ids=lambda file: file.stem)
def test_the_examples_run(file, in_tmp):
    module = importlib.import_module(".".join(file.relative_to(ROOT / "src").with_suffix("").parts))
    results = doctest.testmod(module, extraglobs={"mh": mh, "torch": torch}, optionflags=doctest.ELLIPSIS)
    assert results.attempted
    assert not results.failed
