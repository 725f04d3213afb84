"""A fitted model with its class names and its preprocessing, saved as safetensors and one JSON file."""

import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from manyheads.atomic import atomically
from manyheads.backbones import BACKBONES
from manyheads.data.inputs import ArrayInputs, Inputs, inputs_from_json
from manyheads.errors import InputError
from manyheads.heads import METHODS, Head, MultiClassHead
from manyheads.matrix import Matrix, check_finite
from manyheads.memory import slices

FORMAT_VERSION = 1
DESCRIPTION, WEIGHTS = "model.json", "weights.safetensors"
BACKBONE_ROWS = 512  # at a time, since a backbone's hidden layers are far wider than its input


class Model(nn.Module):
    """`predict` and its kin take what the model was trained on, a DataFrame or an array, and return NumPy."""

    def __init__(
        self, head: Head, classes: Sequence[Any], *, backbone: nn.Module | None = None, inputs: Inputs | None = None
    ) -> None:
        super().__init__()
        self.classes = [str(name) for name in classes]
        if not len(self.classes) == len(set(self.classes)) == head.num_classes:
            raise InputError(f"the head has {head.num_classes} classes; give that many different names.")
        self.head, self.backbone = head, backbone
        self.inputs = inputs or ArrayInputs(None if backbone else head.in_features)

    def forward(self, features: Tensor) -> Tensor:
        """Raw scores for features that are already encoded."""
        return self.head(self.backbone(features) if self.backbone else features)

    def predict(self, rows: Any) -> Any:
        """An array of class names or, from a multi-label model, a list of label names for each row."""
        decided = self.read(self.inputs.encode(rows), self.head.predict)
        return self.names_in(decided) if self.head.multilabel else np.array(self.classes, dtype=object)[decided]

    def predict_proba(self, rows: Any) -> np.ndarray:
        """(N, K), with columns in the order of `classes`."""
        return self.read(self.inputs.encode(rows), self.head.predict_proba)

    def predict_set(self, rows: Any) -> list[list[str]]:
        """The names in each row's conformal prediction set."""
        if not isinstance(self.head, MultiClassHead):
            raise InputError("a multi-label model has no prediction sets; use predict.")
        return self.names_in(self.read(self.inputs.encode(rows), self.head.predict_set))

    def names_in(self, chosen: np.ndarray) -> list[list[str]]:
        return [[self.classes[index] for index in row.nonzero()[0]] for row in chosen]

    @torch.no_grad()
    def read(self, features: Matrix, reading: Callable[[Tensor], Tensor]) -> np.ndarray:
        """Apply one of the head's predictions to encoded rows, a block at a time."""
        runs = slices(len(features), self.block_rows) or [slice(0, 0)]
        return torch.cat([reading(self.embed(features, run)).cpu() for run in runs]).numpy()

    @torch.no_grad()
    def embed(self, features: Matrix, rows: slice, first_row: int = 0) -> Tensor:
        """What the head reads for these encoded rows. A message counts rows from `first_row`."""
        block = features.take(rows).to(self.head.weight.device)
        check_finite(block, slice(first_row + rows.start, None))
        if self.backbone is None:
            return block
        block = block.to(self.head.weight.dtype) if block.is_floating_point() else block
        block = block.unflatten(1, features.row_shape) if features.row_shape and not features.sparse else block
        was_training = self.backbone.training
        embedded = self.backbone.eval()(block)
        self.backbone.train(was_training)
        return embedded

    @property
    def block_rows(self) -> int:
        return min(self.head.block_rows, BACKBONE_ROWS if self.backbone else 8192)

    def save(self, folder: str | Path) -> None:
        """Write the model to a new folder, whole or not at all."""
        folder = Path(folder)
        if folder.exists() and (folder.is_file() or any(folder.iterdir())):
            raise InputError(f"{folder} exists already; save to a new folder.")
        tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in self.state_dict().items()}
        weights = safetensors.torch.save(tensors)
        head, backbone = self.head, self.backbone
        shape = {"in_features": head.in_features, "num_classes": head.num_classes, "bias": head.bias is not None}
        description = {
            "format_version": FORMAT_VERSION,
            "method": _kind(head, METHODS),
            "head": shape | head.settings(),
            "classes": self.classes,
            "backbone": backbone and {"kind": _kind(backbone, BACKBONES), "settings": _settings(backbone)},
            "inputs": self.inputs.to_json(),
            "weights_sha256": hashlib.sha256(weights).hexdigest(),
        }
        with atomically(folder) as draft:
            draft.mkdir()
            (draft / WEIGHTS).write_bytes(weights)
            (draft / DESCRIPTION).write_text(json.dumps(description, indent=1, ensure_ascii=False), encoding="utf-8")


def load(folder: str | Path, *, head: type[Head] | None = None, backbone: nn.Module | None = None) -> Model:
    """Open a saved model, or the model of a run's folder, on the CPU.

    No file decides what is imported. If the head is not a built-in one, pass its class; if the backbone is not,
    pass a module of the same shape, which receives the saved weights.
    """
    folder = Path(folder).expanduser()
    folder = folder / "model" if (folder / "model" / DESCRIPTION).is_file() else folder
    for name in (DESCRIPTION, WEIGHTS):
        if not (folder / name).is_file():
            raise InputError(f"{folder} is not a saved model: it has no {name}. Give the model folder of a run.")
    try:
        return _open(folder, head, backbone)
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError, safetensors.SafetensorError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else " ".join(str(error).split())[:200]
        raise InputError(f"the model in {folder} is damaged ({cause}). Copy it again, or train it again.") from error


def _open(folder: Path, head_class: type[Head] | None, backbone: nn.Module | None) -> Model:
    description = json.loads((folder / DESCRIPTION).read_text(encoding="utf-8"))
    if (version := description["format_version"]) != FORMAT_VERSION:
        raise InputError(
            f"{folder} has model format {version!r}; this release reads {FORMAT_VERSION}. Upgrade manyheads."
        )
    weights = (folder / WEIGHTS).read_bytes()
    if hashlib.sha256(weights).hexdigest() != description["weights_sha256"]:
        raise ValueError(f"{WEIGHTS} does not match its checksum")
    with torch.device("meta"):  # so that no size in the file can ask for memory
        head = (head_class or _built_in(description["method"], METHODS, "head=ItsClass"))(**description["head"])
        if description["backbone"] and backbone is None:
            kind, settings = description["backbone"]["kind"], description["backbone"]["settings"]
            backbone = _built_in(kind, BACKBONES, "backbone=a_module_like_it")(**settings)
    if len(set(description["classes"])) != head.num_classes:
        raise ValueError(f"it names {len(set(description['classes']))} classes for a head of {head.num_classes}")
    model = Model(head, description["classes"], backbone=backbone, inputs=inputs_from_json(description["inputs"]))
    if not backbone and model.inputs.width != head.in_features:
        raise ValueError(f"it encodes {model.inputs.width} features for a head of {head.in_features}")
    model.load_state_dict(safetensors.torch.load(weights), assign=True)
    return model.eval()


def _kind(module: nn.Module, built_in: dict[str, Any]) -> str:
    own = type(module)
    return next((kind for kind, known in built_in.items() if known is own), f"{own.__module__}.{own.__qualname__}")


def _settings(backbone: nn.Module) -> Any:
    return backbone.settings if type(backbone) in BACKBONES.values() else {}


def _built_in(kind: str, built_in: dict[str, Any], argument: str) -> Any:
    if kind not in built_in:
        raise InputError(
            f"this model holds a {kind!r}, which is not built in. Open it with mh.load(folder, {argument})."
        )
    return built_in[kind]
