"""Finding a Hugging Face model and opening it, such that no file can have code run or fetched."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from manyheads.errors import InputError

LOCAL: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
_WANTED = ["*.json", "*.txt", "*.model", "*.jinja", "model*.safetensors"]
_UNWANTED = ["onnx/*", "openvino/*"]
# Through keys with these words, a config can name code of its own, kernels on the hub, other packages or other weights.
_NAMES_CODE = (
    "auto_map",
    "implementation",
    "quantization_config",
    "transformers_weights",
    "custom_pipelines",
    "use_kernels",
    "kernel_config",
    "gguf",
    "name_or_path",
)


def check_the_extra() -> None:
    if missing := [name for name in ("sentence_transformers", "transformers", "PIL") if not find_spec(name)]:
        raise InputError(f"an encoder needs {' and '.join(missing)}; install manyheads with its [encoders] extra.")


def model_folder(name: str) -> Path:
    """A local folder, or a download, which Hugging Face's own cache answers if the hub cannot be reached."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=_WANTED, ignore_patterns=_UNWANTED))
    except Exception as error:  # of the hub, or of whichever HTTP library it uses
        raise InputError(
            f"the encoder {name!r} is no folder, and cannot be downloaded from Hugging Face ({type(error).__name__}). "
            "Check its name and the network, or copy the model's folder here and give that as encoder."
        ) from error


@contextmanager
def harmless_copy(folder: Path) -> Iterator[Path]:
    """Only its weights, its vocabulary and its configs, less whatever in those could name code."""
    from transformers import CONFIG_MAPPING

    if (folder / "adapter_config.json").exists() or not any(folder.glob("**/model*.safetensors")):
        raise InputError(
            f"{folder} needs whole weights in model.safetensors, since nothing is unpickled. "
            "Merge any adapter, and save the model again with save_pretrained."
        )
    if (kind := read_json(folder / "config.json").get("model_type", "bert")) not in CONFIG_MAPPING:
        raise InputError(
            f"{folder} holds no model that transformers has built in (its model_type is {kind!r}), "
            "and a model's own code is never run. Choose another encoder."
        )
    with TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        for file in files_of(folder):
            (copy := Path(temporary, file.relative_to(folder))).parent.mkdir(parents=True, exist_ok=True)
            if file.match("*config*.json"):
                copy.write_text(json.dumps(_without_code(read_json(file))), encoding="utf-8")
            else:
                (shutil.copyfile if os.name == "nt" else os.symlink)(file.resolve(), copy)
        yield Path(temporary)


def files_of(folder: Path) -> list[Path]:
    """Its own and its modules', but not those of a trainer's checkpoints."""
    paths = {"", *(str(module.get("path")) for module in read_json(folder / "modules.json"))}
    folders = [one for one in (folder, *folder.iterdir()) if one.is_dir() and (one == folder or one.name in paths)]
    return sorted(
        file for one in folders for file in one.iterdir() if any(map(file.match, _WANTED)) and file.name[0] != "."
    )


def read_json(path: Path) -> Any:
    """Empty if there is no such file."""
    return json.loads(path.read_text(encoding="utf-8")) if path.is_file() else {}


@contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' progress bars and its reports of the weights that an encoder has no use for."""
    from transformers.utils import logging

    level, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()


def _without_code(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {key: _without_code(value) for key, value in config.items() if not any(word in key for word in _NAMES_CODE)}
