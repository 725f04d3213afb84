"""A pretrained encoder of images."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from manyheads._utils.memory import slices
from manyheads.encoders.encoder import Pretrained
from manyheads.encoders.networks import LOCAL
from manyheads.errors import InputError
from manyheads.io.images import content_hash, read_image

_CPU_IMAGES, _GPU_IMAGES = 8, 64  # in a batch
_MOST_READERS = 8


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
