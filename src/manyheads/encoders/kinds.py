"""The encoders of texts and of images, opened by a name or from a model's folder."""

import hashlib
import json
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from manyheads._utils.matrix import slices
from manyheads.encoders.encoder import (
    LOCAL,
    Pretrained,
    check_the_extra,
    files_of,
    harmless_copy,
    model_folder,
    quietly,
    read_json,
)
from manyheads.errors import InputError, cause_of
from manyheads.io.images import content_hash, read_image

_CPU_TOKENS, _GPU_TOKENS = 2**10, 2**14  # in a batch
_LETTERS_PER_TOKEN, _BATCHES_AT_ONCE = 4, 8
_MOST_TOKENS = 8192  # for a model that states no limit
_CPU_IMAGES, _GPU_IMAGES = 8, 64  # in a batch
_MOST_READERS = 8


class TextEncoder(Pretrained):
    kind = "text"

    @classmethod
    def opened(cls, folder: Path, name: str, recipe: dict[str, Any] | None = None) -> "TextEncoder":
        """`folder` is a copy that may be changed. Format 2 kept a `recipe` in place of the library's files."""
        from sentence_transformers import SentenceTransformer

        if recipe:
            _write_format_2(folder, **recipe)
        options = {"model_kwargs": {"dtype": torch.float32, "use_safetensors": True}, **LOCAL}
        network: Any = SentenceTransformer(str(folder), device="cpu", **options)
        if hasattr(tokenizer := network.tokenizer, "all_special_ids"):  # as all but a table of static vectors have
            if len(tokenizer) <= len(tokenizer.all_special_ids):  # which transformers makes up for want of files
                raise InputError(f"{name} has no tokenizer. Save the model's own there, with save_pretrained.")
            tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
            network.max_seq_length = min(network.max_seq_length, _positions(network))
        return cls(network, name)

    @property
    def max_tokens(self) -> int:
        return self.network.max_seq_length

    def are_too_long(self, texts: list[str]) -> list[bool]:
        prompt, most = self._prompt or "", self.max_tokens
        return [
            len((prompt + text).encode()) + 2 > most
            and len(self.network.tokenizer(prompt + text, truncation=True, max_length=most + 1).input_ids) > most
            for text in texts
        ]

    def save(self, folder: Path) -> None:
        self.network.save(str(folder), create_model_card=False)

    def batch(self, items: Sequence[str]) -> dict[str, Any]:
        return dict(self.network.preprocess(list(items), prompt=self._prompt))

    def pooled(self, batch: dict[str, Any]) -> Tensor:
        return self.network(dict(batch))["sentence_embedding"][:, : self.network.truncate_dim]

    def encoded(self, items: Sequence[str]) -> Iterator[tuple[Sequence[int], Tensor]]:
        """A batch is as large as its texts are short. The longest go first, so a lack of memory shows at once."""
        order = sorted(range(len(items)), key=lambda place: -len(items[place]))
        tokens = _CPU_TOKENS if self.device.type == "cpu" else _GPU_TOKENS
        while order:
            size = max(1, int(tokens // min(self.max_tokens, 2 + len(items[order[0]]) / _LETTERS_PER_TOKEN)))
            places, order = order[: _BATCHES_AT_ONCE * size], order[_BATCHES_AT_ONCE * size :]
            texts = [items[place] for place in places]
            yield places, self.network.encode(texts, batch_size=size, convert_to_tensor=True, show_progress_bar=False)

    def key(self, item: str) -> bytes:
        return hashlib.sha256(item.encode()).digest()

    def example(self) -> dict[str, Any]:
        return self.batch(["a text"])

    @property
    def _prompt(self) -> str | None:
        return self.network.prompts.get(self.network.default_prompt_name)


def _positions(network: Any) -> int:
    """RoBERTa's positions start after its padding, so it has two fewer than its config says."""
    for name, table in network.named_modules():
        if name.endswith("position_embeddings") and getattr(table, "padding_idx", None) is not None:
            return table.num_embeddings - table.padding_idx - 1
    return network.max_seq_length if network.max_seq_length < 2**30 else _MOST_TOKENS


def _write_format_2(
    folder: Path,
    modes: list[str],
    normalize: bool,
    prompt: str,
    pools_the_prompt: bool,
    lower_case: bool,
    max_tokens: int,
) -> None:
    config, tokenizer = read_json(folder / "config.json"), read_json(folder / "tokenizer.json")
    kinds = ["Transformer", "Pooling", *["Normalize"] * normalize]
    width = next(config[name] for name in ("hidden_size", "dim", "d_model", "n_embd") if name in config)
    files = {
        "modules": [
            {
                "name": kind,
                "path": "" if kind == "Transformer" else kind,
                "type": f"sentence_transformers.models.{kind}",
            }
            for kind in kinds
        ],
        "Pooling/config": {"embedding_dimension": width, "pooling_mode": modes, "include_prompt": pools_the_prompt},
        "sentence_bert_config": {"max_seq_length": max_tokens, "do_lower_case": lower_case},
        "config_sentence_transformers": {"prompts": {"own": prompt}, "default_prompt_name": "own" if prompt else None},
        "tokenizer_config": {
            "tokenizer_class": "TokenizersBackend",
            "pad_token": tokenizer["added_tokens"][0]["content"],
            "truncation_side": tokenizer["truncation"]["direction"].lower(),
        },
    }
    (folder / "Pooling").mkdir()
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content), encoding="utf-8")


class ImageEncoder(Pretrained):
    kind = "image"

    def __init__(self, network: Any, name: str, processor: Any, pools: bool) -> None:
        super().__init__(network, name)
        self.processor, self._pools = processor, pools

    @classmethod
    def opened(cls, folder: Path, name: str, pools: bool = False) -> "ImageEncoder":
        """Unless it `pools`, it takes the first token of any network that has no pooled output, as format 2 did."""
        from transformers import AutoImageProcessor, AutoModel

        options = {"dtype": torch.float32, "use_safetensors": True, "output_loading_info": True, **LOCAL}
        network, loaded = AutoModel.from_pretrained(folder, **options)
        if any(key.startswith("pooler.") for key in loaded["missing_keys"]):  # as a classifier's checkpoint lacks it
            network.pooler = None
        # With Pillow's resizing, so that the vectors do not depend on whether torchvision is installed.
        return cls(network, name, AutoImageProcessor.from_pretrained(folder, backend="pil", **LOCAL), pools)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"pools": self._pools}

    def save(self, folder: Path) -> None:
        self.network.save_pretrained(folder)
        self.processor.save_pretrained(folder)

    def pooled(self, batch: dict[str, Tensor]) -> Tensor:
        """The network's own pooled output, or else its class token, or else the mean of its patches or its map. Of a
        model like CLIP, that of its image tower."""
        output = getattr(self.network, "get_image_features", self.network)(batch["pixel_values"].to(self.network.dtype))
        if (pooled := output.get("pooler_output")) is not None:
            return pooled.flatten(2).mean(2) if self._pools and pooled.ndim == 4 else pooled.flatten(1)
        states = output.last_hidden_state
        has_class_token = any("cls_token" in name or "class_emb" in name for name, _ in self.network.named_parameters())
        if not self._pools or (has_class_token and states.ndim == 3):
            return states[:, 0].flatten(1)
        return states.mean(1) if states.ndim == 3 else states.flatten(2).mean(2)

    def batch(self, items: Sequence[Path]) -> dict[str, Tensor]:
        """Each image is made small as soon as it is read."""
        with ThreadPoolExecutor(min(_MOST_READERS, torch.get_num_threads())) as readers:
            pixels = list(readers.map(lambda path: self._pixels(read_image(path)), items))
        if len({one.shape for one in pixels}) > 1:
            raise InputError(f"the encoder {self.name} leaves images in different sizes. Choose another.")
        return {"pixel_values": torch.cat(pixels)}

    def encoded(self, items: Sequence[Path]) -> Iterator[tuple[Sequence[int], Tensor]]:
        for run in slices(len(items), _CPU_IMAGES if self.device.type == "cpu" else _GPU_IMAGES):
            pixels = self.batch(items[run])["pixel_values"].to(self.device)
            yield range(run.start, run.stop), self.pooled({"pixel_values": pixels})

    def key(self, item: Path) -> bytes:
        return content_hash(item)

    def example(self) -> dict[str, Tensor]:
        from PIL import Image

        return {"pixel_values": self._pixels(Image.radial_gradient("L").convert("RGB"))}

    def _pixels(self, image: Any) -> Tensor:
        # Unless it is told, the processor takes a height of 1 or 3 for the colours.
        return self.processor(image, input_data_format="channels_last", return_tensors="pt").pixel_values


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
