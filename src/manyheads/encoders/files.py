"""Opening an encoder by its name, and keeping one in a model's folder."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from manyheads.encoders.encoder import Pretrained
from manyheads.encoders.image import ImageEncoder
from manyheads.encoders.networks import check_the_extra, files_of, harmless_copy, model_folder, quietly, read_json
from manyheads.encoders.text import TextEncoder
from manyheads.errors import InputError, cause_of

_KINDS: dict[str, Any] = {kind.kind: kind for kind in (TextEncoder, ImageEncoder)}


def open_encoder(name: str) -> Pretrained:
    """By a Hugging Face name, or from a local folder."""
    check_the_extra()
    with _opening(name):
        folder = model_folder(name).resolve()
        if (folder / "model.json").is_file() and (own := sorted(folder.glob("*_encoder"))):
            raise InputError(f"{name} is a whole model. To use its encoder again, give {Path(name) / own[0].name}.")
        kind = folder.name.removesuffix("_encoder")
        if entry := read_json(folder.parent / "model.json").get("encoders", {}).get(kind):
            return read_encoder(kind, folder, entry)  # whose settings stand in that file
        settings: dict[str, Any] = {"name": folder.name if Path(name).expanduser().is_dir() else name}  # no local path
        kind = "image" if (folder / "preprocessor_config.json").is_file() else "text"
        settings |= {"pools": True} if kind == "image" else {}
        encoder, again = (_opened(kind, folder, settings) for _ in range(2))
        if not torch.allclose(encoder.example_vector(), again.example_vector(), atol=1e-5):
            raise InputError(
                f"{name} gives another vector each time, so it lacks the weights of a layer, or masks its input at "
                "random. Choose another encoder."
            )
        encoder.fingerprint = _fingerprint(_checksums(folder), settings)
    return encoder


def write_encoder(encoder: Pretrained, folder: Path) -> dict[str, Any]:
    """Returns its entry for model.json."""
    with quietly():
        encoder.save(folder)
    for weights in folder.rglob("*.safetensors"):  # which safetensors lets only their owner read
        shutil.copymode(next(folder.glob("*.json")), weights)
    return {"settings": encoder.settings(), "sha256": _checksums(folder)}


def read_encoder(kind: str, folder: Path, entry: dict[str, Any]) -> Pretrained:
    check_the_extra()
    if not folder.is_dir() or _checksums(folder) != entry["sha256"]:
        raise ValueError(f"the files of {folder.name} do not match their checksums")
    with _opening(str(folder)):
        encoder = _opened(kind, folder, entry["settings"])
    encoder.fingerprint = _fingerprint(entry["sha256"], entry["settings"])
    return encoder


def _opened(kind: str, folder: Path, settings: dict[str, Any]) -> Pretrained:
    with harmless_copy(folder) as copy:
        return _KINDS[kind].opened(copy, **settings).eval()


def _fingerprint(checksums: dict[str, str], settings: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps([checksums, settings | {"name": None}]).encode()).hexdigest()


@contextmanager
def _opening(name: str) -> Iterator[None]:
    try:
        with quietly():
            yield
    except InputError:
        raise
    except Exception as error:  # transformers and tokenizers raise every kind, down to a bare Exception
        raise InputError(
            f"{name} cannot be used as an encoder of texts or images ({cause_of(error)}). Choose another."
        ) from error


def _checksums(folder: Path) -> dict[str, str]:
    checksums = {}
    for path in files_of(folder):
        with path.open("rb") as stream:
            checksums[path.relative_to(folder).as_posix()] = hashlib.file_digest(stream, "sha256").hexdigest()
    return checksums
