"""Opening an encoder by its name, and keeping one in a model's folder."""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from manyheads.encoders.base import Pretrained
from manyheads.encoders.image import ImageEncoder
from manyheads.encoders.networks import check_the_extra, model_folder, quietly, read_json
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
            return read_encoder(kind, folder, entry)  # whose pooling and prompt stand in that file
        # A saved model holds no local path.
        shown = folder.name if Path(name).expanduser().is_dir() else name
        reads_images = (folder / "preprocessor_config.json").is_file()
        encoder = ImageEncoder.saved(folder, shown) if reads_images else TextEncoder.published(folder, shown)
        encoder.width  # noqa: B018, so that a model which is no encoder fails here
    return encoder.eval()


def write_encoder(encoder: Pretrained, folder: Path) -> dict[str, Any]:
    """Returns its entry for model.json."""
    with quietly():
        encoder.save(folder)
    for weights in folder.glob("*.safetensors"):  # which safetensors lets only their owner read
        shutil.copymode(folder / "config.json", weights)
    return {"settings": encoder.settings(), "sha256": _checksums(folder)}


def read_encoder(kind: str, folder: Path, entry: dict[str, Any]) -> Pretrained:
    saved = _KINDS[kind].saved
    check_the_extra()
    if not folder.is_dir() or _checksums(folder) != entry["sha256"]:
        raise ValueError(f"the files of {folder.name} do not match their checksums")
    with _opening(str(folder)):
        return saved(folder, **entry["settings"]).eval()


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
    for path in sorted(folder.glob("[!.]*")):
        with path.open("rb") as stream:
            checksums[path.name] = hashlib.file_digest(stream, "sha256").hexdigest()
    return checksums
