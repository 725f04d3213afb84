"""Encoders with random weights, saved as Hugging Face and sentence-transformers save them, and rows for them."""

import json
import string
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import transformers
from PIL import Image

WORDS = {"fruit": "apple pear plum fig lime", "tool": "saw drill file axe rake", "beast": "cat dog owl fox elk"}
FILLERS = ["my", "old", "new", "is", "here", "gone", "the", "query", "very"]
COLOURS = {"red": (200, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 200)}
SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}


def text_encoder(folder, pooling=None, normalize=True, prompt=None, max_tokens=12, seed=0):
    folder = Path(folder)
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *" ".join(WORDS.values()).split(), *FILLERS, *string.digits]
    transformers.BertTokenizer({token: index for index, token in enumerate(tokens)}).save_pretrained(folder)
    torch.manual_seed(seed)
    transformers.BertModel(transformers.BertConfig(vocab_size=len(tokens), **SIZES)).save_pretrained(folder)
    kinds = ["Transformer", "Pooling", *["Normalize"] * normalize]
    (folder / "Pooling").mkdir(exist_ok=True)
    for name, content in {
        "modules": [
            {"name": kind, "path": kind.removeprefix("Transformer"), "type": f"sentence_transformers.models.{kind}"}
            for kind in kinds
        ],
        "Pooling/config": {"embedding_dimension": 32} | (pooling or {"pooling_mode": "mean"}),
        "sentence_bert_config": {"max_seq_length": max_tokens},
        "config_sentence_transformers": {"prompts": {"own": prompt}, "default_prompt_name": prompt and "own"},
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return str(folder)


def image_encoder(folder, kind="ViTForImageClassification"):
    sizes = {"image_size": 16, "patch_size": 8, **SIZES}
    maps = {"num_encoder_blocks": 1, "depths": [1], "hidden_sizes": [8]}
    config = {
        "ViTForImageClassification": lambda: transformers.ViTConfig(**sizes),
        "ResNetModel": lambda: transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1]),
        "IJepaModel": lambda: transformers.IJepaConfig(**sizes),
        "ViTMAEModel": lambda: transformers.ViTMAEConfig(**sizes | {"patch_size": 2}),
        "SegformerModel": lambda: transformers.SegformerConfig(**maps, sr_ratios=[1], num_attention_heads=[1]),
        "PoolFormerModel": lambda: transformers.PoolFormerConfig(**maps),
        "CLIPModel": lambda: transformers.CLIPConfig(text_config=SIZES, vision_config=sizes, projection_dim=8),
    }[kind]()
    getattr(transformers, kind)(config).save_pretrained(folder)
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}}
    Path(folder, "preprocessor_config.json").write_text(json.dumps(processor))
    return str(folder)


def sentences(rows=150, seed=0):
    rng, kinds = np.random.default_rng(seed), np.resize(list(WORDS), rows)
    texts = [
        rng.permutation([rng.choice(WORDS[kind].split()), *rng.choice(FILLERS, rng.integers(2, 6))]) for kind in kinds
    ]
    return pd.DataFrame({"note": map(" ".join, texts), "kind": kinds})


def photos(folder, each=10, seed=0):
    rng = np.random.default_rng(seed)
    for name, colour in COLOURS.items():
        Path(folder, name).mkdir(parents=True)
        for number in range(each):
            pixels = (colour + rng.integers(-30, 30, (20, 24, 3))).astype(np.uint8)
            Image.fromarray(pixels).save(Path(folder, name, f"{number}.png"))
    return str(folder)
