"""The keywords of `mh.train`, as the settings that the command would compose from the same keys."""

from typing import Any

from manyheads.backbones import BACKBONES
from manyheads.data.dataset import Dataset
from manyheads.errors import InputError
from manyheads.heads import HEADS, METHODS
from manyheads.pipeline.settings import (
    BackboneSettings,
    ExactSettings,
    FileSettings,
    SGDSettings,
    TrainerSettings,
    TrainSettings,
    target_of,
)

_METHOD_TARGETS = {name: f"manyheads.heads.{kind.__name__}" for name, kind in HEADS.items()}
_BACKBONE_TARGETS = {"none": None} | {name: f"manyheads.backbones.{kind.__name__}" for name, kind in BACKBONES.items()}
_NODES = ("method", "backbone.network", "fit.optimizer", "fit.scheduler", "trainer.logger")


def keywords_help() -> str:
    """A section of the docstring of `mh.train`."""
    named = ("path", "target", "val_path", "test_path", "val_target", "test_target", "out")
    lines = ["    Keywords:"]
    for keys in (FileSettings, TrainSettings, ExactSettings, SGDSettings, BackboneSettings, TrainerSettings):
        for one in keys.fields():
            if one.name not in named:
                lines.append(
                    f"        {keys.key(one.name)}: {one.metadata['about']}. Default: {one.metadata['default']!r}."
                )
    return "\n".join(lines) + "\n"


def settings_from(data: Any, keywords: dict[str, Any]) -> TrainSettings:
    """A key in a group is written with its dot, or in a dict that is given for the group."""
    flat: dict[str, Any] = {"method": "softmax"}
    for name, value in keywords.items():
        flat |= _flattened(f"data.{name}" if name in FileSettings.defaults() else name, value)
    if "head" in flat:
        raise InputError("there is no setting head. Give a head, or its class, as method.")
    for name, prefix in (("validation", "data.val"), ("test", "data.test")):
        if (rows := flat.pop(name, None)) is not None:
            is_pair = isinstance(rows, tuple) and len(rows) == 2
            flat |= {f"{prefix}_path": rows[0], f"{prefix}_target": rows[1]} if is_pair else {f"{prefix}_path": rows}
    if not isinstance(data, Dataset):
        flat["data.path"] = data
    else:
        for name in [name for name in flat if name.startswith("data.")]:
            if flat.pop(name) is not None:
                raise InputError(f"{name.removeprefix('data.')} has no meaning beside a Dataset, which brings its own.")
        flat["data._target_"] = data
    if "fit" in flat:
        flat["fit.kind"] = flat.pop("fit")
    if "backbone" in flat or flat.get("backbone.network") in list(_BACKBONE_TARGETS):
        given = flat.pop("backbone", flat.get("backbone.network"))
        flat["backbone.network"] = _built_in(given, _BACKBONE_TARGETS, "backbone")
    flat["method"] = _built_in(flat["method"], _METHOD_TARGETS, "method")
    if _needs_gradient_steps(flat["method"]):
        flat.setdefault("fit.kind", "sgd")
    return TrainSettings.of(_nested(flat))


def _needs_gradient_steps(method: Any) -> bool:
    """Whether it is a built-in head that has no exact fit, given by its path, as a class or as an object."""
    unsolvable = tuple(kind for name, kind in HEADS.items() if name not in METHODS)
    given = target_of({"_target_": method})
    return issubclass(given if isinstance(given, type) else type(given), unsolvable)


def _nested(flat: dict[str, Any]) -> dict[str, Any]:
    """An object that is given for a node stands where the node's `_target_` would."""
    nested: dict[str, Any] = {}
    for name, value in flat.items():
        is_object = name in _NODES and value not in (None, False)
        *groups, last = (f"{name}._target_" if is_object else name).split(".")
        inner = nested
        for group in groups:
            if not isinstance(inner := inner.setdefault(group, {}), dict):
                raise InputError(f"there is no setting {name}, since {group} is {inner!r}.")
        inner[last] = None if name in _NODES and value is False else value
    return nested


def _flattened(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict) or not name.startswith(("fit", "trainer", "backbone", "method")):
        return {name: value}
    return {key: inner for part, own in value.items() for key, inner in _flattened(f"{name}.{part}", own).items()}


def _built_in(value: Any, targets: dict[str, Any], key: str) -> Any:
    if isinstance(value, str) and value not in targets:
        raise InputError(f"there is no {key} {value!r}; choose one of {', '.join(targets)}, or give your own.")
    return targets[value] if isinstance(value, str) else value
