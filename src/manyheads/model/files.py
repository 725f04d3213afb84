"""A model as a folder of safetensors and one JSON file. docs/reference.md describes the format."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from manyheads._utils.atomic import atomically
from manyheads._utils.modules import evaluating
from manyheads.backbones import BACKBONES
from manyheads.errors import InputError, cause_of
from manyheads.heads import HEADS
from manyheads.heads.base import Head
from manyheads.heads.calibrated import saved_values
from manyheads.heads.linear import first_parameter, has_hooks, why_not_plain
from manyheads.preprocessing.inputs import ArrayInputs, Inputs, PixelInputs, TokenInputs

FORMAT_VERSION = 3
DESCRIPTION, WEIGHTS = "model.json", "weights.safetensors"
_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, RuntimeError, safetensors.SafetensorError)


class Parts(NamedTuple):
    head: Head
    classes: list[Any]
    backbone: nn.Module | None
    inputs: Inputs
    positive: Any

    def modules(self) -> nn.Module:
        return nn.ModuleDict({"head": self.head} | ({} if self.backbone is None else {"backbone": self.backbone}))


def write_parts(folder: Path, parts: Parts) -> None:
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} exists already; save to a new folder.")
    head, backbone = parts.head, parts.backbone
    shape = {"in_features": head.in_features, "num_classes": head.num_classes, "bias": head.bias is not None}
    state = parts.modules().state_dict(keep_vars=True)
    state |= {f"head.{name}": value for name, value in saved_values(head).items()}
    tied = _tied_names(state)
    tensors = {name: value.detach().cpu().contiguous().clone() for name, value in state.items() if name not in tied}
    description = {
        "format_version": FORMAT_VERSION,
        "method": _kind(head, HEADS),
        "head": shape | head._score_settings() | head.settings(),
        "classes": parts.classes,
        "positive": parts.positive,
        "backbone": backbone and {"kind": _kind(backbone, BACKBONES), "settings": _settings(backbone)},
        "inputs": parts.inputs.to_json(),
        "tied": tied,
    }
    _check_it_would_open(parts, description)
    weights = safetensors.torch.save(tensors)
    description["weights_sha256"] = hashlib.sha256(weights).hexdigest()
    with atomically(folder) as draft:
        draft.mkdir()
        description["encoders"] = _write_encoders(parts.inputs.encoders, draft)
        (draft / WEIGHTS).write_bytes(weights)
        (draft / DESCRIPTION).write_text(json.dumps(description, indent=1, ensure_ascii=False), encoding="utf-8")


def read_parts(folder: Path, head_class: type[Head] | None, backbone: nn.Module | None) -> Parts:
    folder = folder / "model" if (folder / "model" / DESCRIPTION).is_file() else folder
    for name in (DESCRIPTION, WEIGHTS):
        if not (folder / name).is_file():
            raise InputError(f"{folder} is not a saved model: it has no {name}. Give the model folder of a run.")
    try:
        return _open(folder, head_class, backbone)
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(
            f"the model in {folder} is damaged ({_cause(error)}). Copy it again, or train it again."
        ) from error


def _open(folder: Path, head_class: type[Head] | None, backbone: nn.Module | None) -> Parts:
    description = json.loads((folder / DESCRIPTION).read_text(encoding="utf-8"))
    if (version := description["format_version"]) not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{folder} has model format {version!r}; this release reads up to {FORMAT_VERSION}. Upgrade manyheads."
        )
    weights = (folder / WEIGHTS).read_bytes()
    if hashlib.sha256(weights).hexdigest() != description["weights_sha256"]:
        raise ValueError(f"{WEIGHTS} does not match its checksum")
    head = _empty(head_class or _built_in(description["method"], HEADS, "head=ItsClass"), description["head"])
    if description["backbone"] and backbone is None:
        kind, settings = description["backbone"]["kind"], description["backbone"]["settings"]
        backbone = _empty(_built_in(kind, BACKBONES, "backbone=a_module_like_it"), settings)
    inputs = _inputs_from_json(description["inputs"], _read_encoders(description.get("encoders", {}), folder))
    parts = Parts(head, description["classes"], backbone, inputs, description.get("positive"))
    if len(set(parts.classes)) != head.num_classes:
        raise ValueError(f"it names {len(set(parts.classes))} classes for a head of {head.num_classes}")
    if not backbone and parts.inputs.width != head.in_features:
        raise ValueError(f"it encodes {parts.inputs.width} features for a head of {head.in_features}")
    # Format 1 lists no ties, and the head migrates its fitted values itself.
    _load_tied(parts.modules(), safetensors.torch.load(weights), description["tied"] if version > 1 else {})
    return parts


def _inputs_from_json(saved: dict[str, Any], encoders: dict[str, Any]) -> Inputs:
    settings = {name: value for name, value in saved.items() if name != "kind"}
    if saved["kind"] == "table":  # so that a model of arrays does not wait for pyarrow
        from manyheads.preprocessing.schema import Schema

        return Schema.from_json(encoders, **settings)
    kinds: list[Any] = [ArrayInputs, PixelInputs, TokenInputs]
    return {known.kind: known for known in kinds}[saved["kind"]](**settings)


def _write_encoders(encoders: dict[str, Any], folder: Path) -> dict[str, Any]:
    if not encoders:  # so that a model of arrays does not wait for pyarrow
        return {}
    from manyheads.encoders.kinds import write_encoder

    return {kind: write_encoder(encoder, folder / f"{kind}_encoder") for kind, encoder in encoders.items()}


def _read_encoders(entries: dict[str, Any], folder: Path) -> dict[str, Any]:
    if not entries:
        return {}
    from manyheads.encoders.kinds import read_encoder

    return {kind: read_encoder(kind, folder / f"{kind}_encoder", entry) for kind, entry in entries.items()}


def _empty(kind: Callable[..., Any], settings: dict[str, Any]) -> Any:
    with torch.device("meta"):  # so that no size in the file can ask for memory
        return kind(**settings)


def _tied_names(state: dict[str, Tensor]) -> dict[str, str]:
    """For each name that is not the first of its tensor, the first."""
    first: dict[int, str] = {}
    firsts = {name: first.setdefault(id(tensor), name) for name, tensor in state.items()}
    return {name: original for name, original in firsts.items() if name != original}


def _load_tied(modules: nn.Module, tensors: dict[str, Tensor], tied: dict[str, str]) -> None:
    modules.load_state_dict(tensors | {name: tensors[original] for name, original in tied.items()}, assign=True)
    loaded = modules.state_dict(keep_vars=True)
    for name, original in tied.items():
        owner, _, attribute = name.rpartition(".")
        setattr(modules.get_submodule(owner), attribute, loaded[original])


def _check_it_would_open(parts: Parts, description: dict[str, Any]) -> None:
    """Refuse what a folder cannot hold. Code is not saved, so hooks, adapters and encodings of one's own are not."""
    try:
        rebuilt = _inputs_from_json(json.loads(json.dumps(description["inputs"])), parts.inputs.encoders)
        is_same = type(rebuilt) is type(parts.inputs)
    except _DAMAGE:
        is_same = False
    if not is_same:
        raise InputError(
            f"{type(parts.inputs).__name__} is not a built-in kind of input, so the saved model would lose it. "
            "Leave inputs= out, and encode the rows before you pass them or in the backbone."
        )
    if type(parts.backbone) in BACKBONES.values() and not _is_as_built(parts.backbone, description["backbone"]):
        raise InputError(
            "the backbone has hooks or layers that its settings do not describe, so the saved model would lose them. "
            "Put it inside a module of your own, such as nn.Sequential(backbone), and pass one like it to mh.load."
        )
    if type(parts.head) in HEADS.values() and why_not_plain(parts.head) is None:
        return
    if cause := _why_head_differs(parts.head, description["head"]):
        raise InputError(
            f"this head cannot be built again from its class and its saved weights: {cause}. Remove its hooks and "
            "merge its adapters, or set them up in a subclass whose settings() returns its own constructor arguments."
        )


def _is_as_built(backbone: Any, description: dict[str, Any]) -> bool:
    rebuilt = _empty(type(backbone), description["settings"])
    return repr(rebuilt) == repr(backbone) and not any(map(has_hooks, backbone.modules()))


def _why_head_differs(head: Head, settings: dict[str, Any]) -> str | None:
    """Build the head as `read_parts` would, and compare its scores."""
    like = first_parameter(head)
    probe = torch.randn(3, head.in_features, generator=torch.Generator().manual_seed(0), device="cpu").to(like)
    try:
        rebuilt = _empty(type(head), json.loads(json.dumps(settings)))
        rebuilt.load_state_dict(head.state_dict(), assign=True)
        if _count_hooks(rebuilt) != _count_hooks(head):
            return "it has a hook"
        with torch.no_grad(), evaluating(head):
            return None if torch.allclose(rebuilt.eval()(probe), head(probe)) else "it would give other scores"
    except _DAMAGE as error:
        return _cause(error)


def _count_hooks(head: Head) -> int:
    return sum(len(module._forward_pre_hooks) + len(module._forward_hooks) for module in head.modules())


def _cause(error: Exception) -> str:
    return f"{error} is missing" if isinstance(error, KeyError) else cause_of(error)


def _kind(module: nn.Module, built_in: dict[str, Any]) -> str:
    own = type(module)
    return next((kind for kind, known in built_in.items() if known is own), f"{own.__module__}.{own.__qualname__}")


def _settings(backbone: nn.Module) -> Any:
    return backbone.settings if type(backbone) in BACKBONES.values() else {}


def _built_in(kind: str, built_in: dict[str, Any], argument: str) -> Any:
    if kind not in built_in:
        raise InputError(
            f"this model holds a {kind!r}, which is not built in. Open it with mh.load(folder, {argument}), "
            "or give the command its run's folder and the --config-dir that it was trained with."
        )
    return built_in[kind]
