"""The settings of a run. The command's keys, their defaults, their help and their checks all come from here."""

import csv
import inspect
import math
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, ClassVar, Literal, Self

from manyheads._utils.keys import COUNT, NAMES, PATHS, POSITIVE, SHARE, TEXT, UP_TO_HALF, Keys, Rule, key
from manyheads.errors import InputError, listed
from manyheads.io.formats import ParseOptions

# Something to build: `_target_` names it, or is it, and the other entries are its arguments.
Node = dict[str, Any]
Device = Literal["auto", "cpu", "cuda"]

NODE = Rule("a _target_ with its arguments")
SEED = Rule("a whole number from 0 to 4294967295", lambda seed: 0 <= seed < 2**32)
PENALTY = Rule("auto, or a number that is 0 or more", lambda l2: 0 <= l2 < math.inf)
AUTO_COUNT = Rule("auto, or a whole number from 0", lambda count: count >= 0)
FOLDS = Rule("a whole number from 2 to 100", lambda count: 2 <= count <= 100)
TARGET = Rule("a share above 0, up to 1", lambda share: 0 < share <= 1)
OPEN_SHARE = Rule("a share above 0 and below 1", lambda share: 0 < share < 1)


@dataclass(frozen=True, kw_only=True)
class FileSettings(ParseOptions):
    """From Python, rows in memory can stand for a path, and their values for the name of a column."""

    prefix: ClassVar[str] = "data."
    path: Any = key(
        None,
        "CSV, TSV, JSON Lines, Parquet, xlsx, npz, safetensors, npy, LIBSVM or a folder of images; or [a,b]",
        PATHS,
    )
    target: Any = key(None, "the label column, or [a,b,c] for 0/1 columns. For npy, the npy file of labels", NAMES)
    val_path: Any = key(None, "never fitted on", PATHS)
    test_path: Any = key(None, "only measured", PATHS)
    val_target: Any = key(None, "where it differs from target, as it does for npy", NAMES)
    test_target: Any = key(None, "likewise", NAMES)
    test_fraction: float = key(0.2, "held out when there is no test_path; 0 trains on all rows", UP_TO_HALF)
    columns: Any = key(None, "[a,b,c]: use only these as features", NAMES)
    drop: Any = key(None, "[a,b,c]: do not use these", NAMES)
    categorical: Any = key(None, "[a,b,c]: take these as categories, although they look like numbers", NAMES)
    text: Any = key(None, "[a,b]: take these as free text, whatever they look like", NAMES)
    weight: Any = key(None, "a column of row weights", TEXT)
    group: Any = key(None, "a column whose equal values stay on one side of every split", TEXT)
    time: Any = key(None, "a column of dates or numbers: every split then holds out the latest rows", TEXT)
    id: Any = key(None, "a column, or [a,b], that names each row in predictions.csv", NAMES)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.time is not None and self.group is not None:
            raise InputError(f"{self.key('time')} cuts at a moment, and so would cut through groups. Give one.")


@dataclass(frozen=True, kw_only=True)
class ExactSettings(Keys):
    prefix: ClassVar[str] = "fit."
    kind: Literal["exact"] = key("exact", "the convex problem of a head alone, solved to its optimum")
    tol: float = key(1e-4, "the relative gap to the optimal objective", OPEN_SHARE)
    max_iterations: int = key(1000, "for each penalty", COUNT)
    memory_mb: float | None = key(None, "beside the features; 1024 on a CPU and 8192 on a GPU", POSITIVE)


@dataclass(frozen=True, kw_only=True)
class SGDSettings(Keys):
    prefix: ClassVar[str] = "fit."
    kind: Literal["sgd"] = key("sgd", "gradient steps under Lightning")
    batch_size: int | None = key(None, "by default 128, or less where rows are few", COUNT)
    val_fraction: float | None = key(None, "hold out this share, in place of the rows that fit=exact would", UP_TO_HALF)
    patience: int | None = key(None, "stop after this many epochs with no gain. The best is kept either way", COUNT)
    checkpoint_every: int = key(1, "save a checkpoint after so many epochs", COUNT)
    optimizer: Node = key({"_target_": "torch.optim.Adam", "lr": None}, "by default, lr is backbone.lr", NODE)
    scheduler: Node | None = key({"_target_": "manyheads.training.warm_cosine"}, "stepped after each batch", NODE)

    def __post_init__(self) -> None:
        super().__post_init__()
        if (rate := self.optimizer["lr"]) is not None and not (isinstance(rate, int | float) and POSITIVE.holds(rate)):
            raise InputError(f"fit.optimizer.lr is {rate!r}; give {POSITIVE.expected}.")


@dataclass(frozen=True, kw_only=True)
class FinetuneSettings(SGDSettings):
    kind: Literal["finetune"] = key("finetune", "an exact fit, and then its encoder and head together")  # type: ignore[assignment]
    batch_size: int | None = key(None, "by default 32", COUNT)
    optimizer: Node = key({"_target_": "torch.optim.Adam", "lr": None}, "lr is the head's, by default 0.001", NODE)


@dataclass(frozen=True, kw_only=True)
class BackboneSettings(Keys):
    prefix: ClassVar[str] = "backbone."
    network: Node | None = key(None, "what stands in front of the head", NODE)
    lr: float | None = key(
        None,
        "under fit=sgd: 0.02 for a head alone, 0.003 for embedding, else 0.002. "
        "Under fit=finetune: 5e-5 for text, 1e-5 for images",
        POSITIVE,
    )


@dataclass(frozen=True, kw_only=True)
class TrainerSettings(Keys):
    """Arguments of Lightning's Trainer. Any that is not named here goes into `others`."""

    prefix: ClassVar[str] = "trainer."
    max_epochs: int | None = key(None, "by default 12 to 100, or 4 under fit=finetune", COUNT)
    devices: int = key(1, "processes, each with a GPU or a share of the CPU", COUNT)
    precision: Any = key("32-true", "as Lightning spells it. Add other arguments as +trainer.NAME=VALUE")
    logger: Node | None = key(
        {"_target_": None, "name": "logs", "version": ""}, "any of Lightning's. fit=sgd has a CSV one by default", NODE
    )
    others: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        own = {name: value for name, value in given.items() if name in cls.defaults()}
        return super().of(own | {"others": {name: value for name, value in given.items() if name not in own}})


FITS: dict[str, type[ExactSettings | SGDSettings]] = {
    "exact": ExactSettings,
    "sgd": SGDSettings,
    "finetune": FinetuneSettings,
}


@dataclass(frozen=True, kw_only=True)
class TrainSettings(Keys):
    data: FileSettings | Node
    method: Node
    fit: ExactSettings | SGDSettings
    backbone: BackboneSettings
    trainer: TrainerSettings
    encoder: str | None = key(None, "of texts or images: a Hugging Face name, or a folder", TEXT)
    l2: float | Literal["auto"] = key("auto", "auto is chosen by validation, or under fit=sgd is 1e-5", PENALTY)
    l1: float | Literal["auto"] = key(0.0, "sets weights to exactly 0. l1=auto turns l2=auto into 0", PENALTY)
    curves: bool | Literal["auto"] = key("auto", "let a table's numbers bend; auto does so where it clearly gains")
    pairs: int | Literal["auto"] = key("auto", "how many pairs of a table's columns act together", AUTO_COUNT)
    class_weight: Any = key(None, "balanced weighs all classes alike; '{a: 5, b: 2}' weighs them by name")
    folds: int | None = key(None, "cross-validate in so many folds, however many rows there are", FOLDS)
    label_smoothing: float = key(0.0, "the share of each target that is spread evenly", SHARE)
    calibrate: bool = key(True, "fit a temperature on the validation scores")
    tune_thresholds: bool = key(True, "for method=multilabel: give each label its best F1 threshold")
    positive: Any = key(None, "of two classes, the one to find; by default true, 1 or yes, or else the rarer", TEXT)
    threshold: float | None = key(None, "predict that class, or each label, above this probability", SHARE)
    min_precision: float | None = key(
        None, "or choose the threshold that gives this precision on held-out rows", TARGET
    )
    min_recall: float | None = key(None, "or the one that gives this recall", TARGET)
    min_accuracy: float | None = key(None, "mark rows as unsure until the others are this accurate", TARGET)
    coverage: float | None = key(None, "such as 0.9, for prediction sets. Rows are set aside for them", OPEN_SHARE)
    coverage_per_class: bool = key(False, "hold that coverage for each class")
    seed: int = key(0, "of the splits and of training", SEED)
    device: Device = key("auto", "or cpu, or cuda")
    progress: bool = key(True, "show progress on stderr")
    out: str | None = key(None, "the run's folder", TEXT)
    resume: bool = key(False, "finish the interrupted run or sweep in out")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.backbone.network and self.fit.kind != "sgd":
            raise InputError(f"fit={self.fit.kind} solves a head alone; with a backbone, use fit=sgd.")
        for name in ("l1", "curves", "pairs"):
            if self.fit.kind != "exact" and getattr(self, name) not in (0, self.defaults()[name]):
                raise InputError(f"{name} is for fit=exact; leave it out under fit={self.fit.kind}.")
        if self.folds and isinstance(self.fit, FinetuneSettings):
            raise InputError("fit=finetune trains its encoder once, so it cannot cross-validate. Leave folds out.")
        if self.coverage_per_class and self.coverage is None:
            raise InputError("coverage_per_class needs the coverage to hold; add one, such as coverage=0.9.")
        if self.resume and self.out is None:
            raise InputError("resume needs out, the folder of the interrupted run.")
        cuts = [name for name in ("threshold", "min_precision", "min_recall") if getattr(self, name) is not None]
        if len(cuts) > 1:
            raise InputError(f"{' and '.join(cuts)} each set the threshold; give only one.")
        object.__setattr__(self, "class_weight", _class_weights(self.class_weight))
        if self.folds and self.val_fraction is not None:
            raise InputError("folds and fit.val_fraction each choose the validation rows; give only one.")

    @property
    def val_fraction(self) -> float | None:
        return self.fit.val_fraction if isinstance(self.fit, SGDSettings) else None

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """From nested dicts, as the command composes them and as a run records them."""
        data, backbone, fit = given["data"], BackboneSettings.of(given.get("backbone", {})), given.get("fit", {})
        kind = fit.get("kind", "sgd" if backbone.network else "exact")
        if kind not in FITS:
            raise InputError(f"fit is {kind!r}; choose one of {', '.join(FITS)}.")
        groups = {
            "data": data if "_target_" in data else FileSettings.of(data),
            "fit": FITS[kind].of(fit),
            "backbone": backbone,
            "trainer": TrainerSettings.of(given.get("trainer", {})),
        }
        return super().of({**given, **groups})

    def nested(self) -> dict[str, Any]:
        """What `of` takes."""
        nested = {name: _values(value) if isinstance(value, Keys) else value for name, value in _values(self).items()}
        return nested | {"trainer": nested["trainer"] | self.trainer.others}


def _class_weights(given: Any) -> str | dict[str, float] | None:
    """The command gives the braces as text, since Hydra refuses most names as keys."""
    if given is None or (isinstance(given, str) and given == "balanced"):
        return given
    try:
        if isinstance(given, str):
            entries = next(csv.reader([given.removeprefix("{").removesuffix("}")], skipinitialspace=True))
            pairs = [entry.rsplit(":", 1) for entry in entries] if given.startswith("{") else []
            weights = {name.strip(" '"): float(weight) for name, weight in pairs}
        else:
            weights = {str(name): float(weight) for name, weight in given.items()}
    except (AttributeError, TypeError, ValueError):
        weights = {}
    if not weights or not all(map(POSITIVE.holds, weights.values())):
        raise InputError(
            f"class_weight is {given!r:.60}; give balanced, or positive weights by name, as '{{a: 5, b: 2}}'."
        )
    return weights


def _values(keys: Keys) -> dict[str, Any]:
    return {one.name: getattr(keys, one.name) for one in fields(keys) if one.name != "others"}


@dataclass(frozen=True, kw_only=True)
class PredictSettings(ParseOptions):
    model: str = key(None, "a run's model folder", TEXT)
    input: str = key(None, "a file of the kind that the model was trained on", TEXT)
    output: str = key(None, "ends in .csv or .parquet", TEXT)
    overwrite: bool = key(False, "replace an output that holds anything but earlier predictions")
    id: Any = key(None, "a column to carry through, or [a,b]", NAMES)
    top_k: int | None = key(None, "write the k likeliest classes, not all; 5 above 1,000 classes", COUNT)
    threshold: float | None = key(
        None, "for the positive one of two classes, or all labels, in place of the saved one", SHARE
    )
    reasons: int | None = key(None, "write so many columns with the largest shares of each prediction", COUNT)
    device: Device = key("auto", "or cpu, or cuda")
    progress: bool = key(True, "show progress on stderr")


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(ParseOptions):
    """From Python, a model and rows in memory can stand for the paths, and values for the name of a column."""

    model: Any = key(None, "a run's model folder", TEXT)
    input: Any = key(None, "a file of the kind that the model was trained on, with labels", TEXT)
    target: Any = key(None, "where the labels are, if not where they were in training", NAMES)
    weight: Any = key(None, "a column of row weights, if not that of training", TEXT)
    group: Any = key(None, "a column of groups that the intervals respect, if not that of training", TEXT)
    out: str | None = key(None, "a new folder, for report.html, metrics.json and predictions.csv", TEXT)
    device: Device = key("auto", "or cpu, or cuda")
    progress: bool = key(True, "show progress on stderr")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("model", "input"):
            if getattr(self, name) is None:
                raise InputError(f"{name} is not set; give {TEXT.expected}.")


def target_of(node: Node) -> Any:
    """A class or function, or an object that is built already."""
    if (target := node.get("_target_")) is None:
        raise InputError(f"the arguments {listed(list(node))} are given, but not what they are for; name that too.")
    try:
        found = pkgutil.resolve_name(target) if isinstance(target, str) else target
        # manyheads.data.mnist names a file and also the function that its package exports.
        return pkgutil.resolve_name(":".join(target.rsplit(".", 1))) if inspect.ismodule(found) else found
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"cannot find _target_ {target!r}: {error}") from error


def is_built(node: Node) -> bool:
    target = target_of(node)
    return not (isinstance(target, type | partial) or inspect.isroutine(target))


def bound(node: Node) -> partial[Any]:
    """The target, with the node's other entries as its arguments."""
    function, arguments = target_of(node), {name: value for name, value in node.items() if name != "_target_"}
    try:
        inspect.signature(function).bind_partial(**arguments)
    except TypeError as error:
        raise InputError(f"cannot call _target_ {node['_target_']!r}: {error}") from error
    return partial(function, **arguments)


def build(node: Node, **offered: Any) -> Any:
    """Call the target, adding those of the `offered` arguments that it names and the node does not set."""
    if is_built(node):
        return target_of(node)
    signature = inspect.signature(function := bound(node))
    arguments = {name: value for name, value in offered.items() if name in signature.parameters and name not in node}
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise InputError(f"cannot call _target_ {node['_target_']!r}: {error}. Add it with a plus.") from error
    return function(**arguments)
