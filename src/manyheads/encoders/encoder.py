"""What the encoders of texts and of images share: finding a network safely, batches, and a cache of the vectors."""

import json
import os
import shutil
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar

import numpy as np
import platformdirs
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from manyheads._utils.modules import evaluating
from manyheads._utils.products import onednn_linear
from manyheads.errors import DataWarning, InputError, warn

_VARIABLE = "MANYHEADS_CACHE"
_WAIT = 60  # seconds, for another run that is writing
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


class Cache:
    def __init__(self, path: Path | None = None) -> None:
        """With no path, it keeps nothing."""
        self._path = path

    @classmethod
    def of(cls, fingerprint: str) -> "Cache":
        folder = os.environ.get(_VARIABLE) or platformdirs.user_cache_path("manyheads") / "embeddings"
        return cls(
            None
            if str(folder).lower() in ("off", "0", "false")
            else Path(folder).expanduser() / f"{fingerprint}.sqlite"
        )

    def read(self, keys: list[bytes]) -> dict[bytes, np.ndarray]:
        rows = self._run("SELECT key, vector FROM vectors WHERE key = ?", ([key] for key in keys))
        return {key: np.frombuffer(vector, "<f4") for key, vector in rows}

    def write(self, keys: list[bytes], vectors: np.ndarray) -> None:
        rows = ((key, vector.tobytes()) for key, vector in zip(keys, vectors.astype("<f4"), strict=True))
        self._run("INSERT OR IGNORE INTO vectors VALUES (?, ?)", rows)

    def _run(self, statement: str, arguments: Iterable[Sequence[bytes]]) -> list[Any]:
        """In one transaction. A cache that fails must not cost the run, so it is then given up."""
        if self._path is None:
            return []
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with closing(sqlite3.connect(self._path, _WAIT)) as database, database:
                database.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB)")
                return [row for own in arguments for row in database.execute(statement, own)]
        except (OSError, sqlite3.Error) as error:
            message = f"the cache {self._path} is not used ({error}). Delete it, or set {_VARIABLE} to another folder."
            warn(DataWarning(message))
            self._path = None
            return []


class Pretrained(nn.Module, ABC):
    """An item is a text, or an image's path."""

    kind: ClassVar[str]
    fingerprint: str  # of the files that it was opened from

    def __init__(self, network: Any, name: str) -> None:
        super().__init__()
        self.network, self.name = network, name
        self._cache = Cache()
        self._report: Callable[[str], None] | None = None

    def forward(self, batch: dict[str, Any]) -> Tensor:
        """For fine-tuning."""
        with self._quick_layers():
            return self.pooled(batch)

    @abstractmethod
    def batch(self, items: Sequence[Any]) -> dict[str, Any]:
        """What `pooled` reads."""

    @abstractmethod
    def pooled(self, batch: dict[str, Any]) -> Tensor:
        """(n, width)."""

    @abstractmethod
    def encoded(self, items: Sequence[Any]) -> Iterator[tuple[Sequence[int], Tensor]]:
        """The places of some of the items, with their vectors, until all are done."""

    @abstractmethod
    def key(self, item: Any) -> bytes:
        """A hash of its content."""

    @abstractmethod
    def example(self) -> dict[str, Any]:
        """A batch."""

    @abstractmethod
    def save(self, folder: Path) -> None: ...

    def settings(self) -> dict[str, Any]:
        """What `opened` needs beside the saved files."""
        return {"name": self.name}

    @property
    def device(self) -> torch.device:
        return self.network.device

    @property
    def width(self) -> int:
        return self.example_vector().shape[1]

    def example_vector(self) -> Tensor:
        with torch.no_grad(), evaluating(self):
            batch = {
                name: part.to(self.device) if isinstance(part, Tensor) else part
                for name, part in self.example().items()
            }
            return self.pooled(batch)

    def embed(self, items: Sequence[Any]) -> np.ndarray:
        """(n, width), for one or more items. Each different one is encoded once."""
        keys = [self.key(item) for item in items]
        vectors = self._cache.read(list(set(keys)))
        new = {key: item for key, item in zip(keys, items, strict=True) if key not in vectors}
        new_keys, done = list(new), 0
        with torch.inference_mode(), evaluating(self), self._quick_layers():
            for places, encoded in self.encoded(list(new.values())):
                if not encoded.isfinite().all():
                    raise InputError(f"the encoder {self.name} gives NaN or infinity. Use it in float32, or another.")
                own_keys, own = [new_keys[place] for place in places], encoded.float().cpu().numpy()
                self._cache.write(own_keys, own)
                vectors |= zip(own_keys, own, strict=True)
                if self._report:
                    self._report(f"Encoding {self.kind}s: {(done := done + len(places)):,} of {len(new):,}")
        return np.stack([vectors[key] for key in keys])

    @contextmanager
    def at_work(self, report: Callable[[str], None], is_cached: bool) -> Iterator[None]:
        """While their vectors are cached, the weights must be those of its files."""
        self._cache, self._report = Cache.of(self.fingerprint) if is_cached else Cache(), report
        try:
            yield
        finally:
            self._cache, self._report = Cache(), None

    def _quick_layers(self) -> Any:
        return _QuickLinear() if self.device.type == "cpu" else nullcontext()


class _QuickLinear(TorchFunctionMode):
    """A network's linear layers by our own choice of kernel, which on some CPUs is far quicker than torch's."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.linear and not kwargs:
            return onednn_linear(*args)
        return function(*args, **kwargs or {})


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
