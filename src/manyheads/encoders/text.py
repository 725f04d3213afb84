"""A pretrained encoder of texts. sentence-transformers decides what its vectors are."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from manyheads.encoders.encoder import Pretrained
from manyheads.encoders.networks import LOCAL, read_json
from manyheads.errors import InputError

_CPU_TOKENS, _GPU_TOKENS = 2**10, 2**14  # in a batch
_LETTERS_PER_TOKEN, _BATCHES_AT_ONCE = 4, 8
_MOST_TOKENS = 8192  # for a model that states no limit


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
