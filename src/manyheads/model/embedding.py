"""The features that a backbone gives for all batches of a loader, ready for `fit`."""

from collections.abc import Iterable, Iterator, Sized
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from manyheads._utils.atomic import atomically
from manyheads._utils.devices import to_device
from manyheads._utils.matrix import as_tensor
from manyheads._utils.modules import as_tuple, embedded_by, evaluating, on_device
from manyheads._utils.progress import progress
from manyheads.errors import InputError


def embed(backbone: nn.Module, loader: Iterable[Any], *, out: str | Path | None = None) -> tuple[Tensor, Tensor]:
    """Run the backbone over the loader in evaluation mode, with no gradient. Each module then has its own mode again.

    Args:
        backbone: A module from a batch's inputs, which are given its device and type, to features (n, ..., D).
        loader: Batches of (inputs, target), or dicts of "labels" and the backbone's keyword arguments.
        out: A new `.npy` file. The features are written there batch by batch, and returned as a memory map.

    Returns:
        The features (N, ..., D) and the targets (N, ...), on the CPU. Features in bfloat16 become float32.

    Examples:
        >>> loader = [(torch.randn(50, 8), torch.arange(50) % 3) for _ in range(4)]
        >>> features, target = mh.embed(torch.nn.Linear(8, 16), loader)
        >>> mh.fit(mh.SoftmaxHead(16, 3), features, target).converged
        True
    """
    if not isinstance(backbone, nn.Module):
        raise InputError(f"backbone is a {type(backbone).__name__}; give an nn.Module, whose mode can be set.")
    path = None if out is None else Path(out).expanduser()
    if path is not None and path.suffix != ".npy":
        raise InputError(f"out is {path}; give a name that ends in .npy.")
    if path is not None and path.exists():
        raise InputError(f"{path} exists already; delete it, or give another name.")
    targets: list[Tensor] = []
    with torch.no_grad(), evaluating(backbone), progress(True, "Embedding") as report:

        def batches() -> Iterator[Tensor]:
            total = _of_how_many(loader)
            for features, target in _embedded(backbone, loader):
                targets.append(target)
                report(f"Embedded batch {len(targets):,}{total}")
                yield features

        features = _joined(list(batches())) if path is None else _written(batches(), path)
    return features, torch.cat(targets)


def _embedded(backbone: nn.Module, loader: Iterable[Any]) -> Iterator[tuple[Tensor, Tensor]]:
    like, shapes = next(chain(backbone.parameters(), backbone.buffers()), None), None
    for batch in loader:
        inputs, target = as_tuple(batch)[:2]
        features = embedded_by(backbone, on_device(inputs, partial(_placed_like, like=like)))
        target = as_tensor(target, "a batch's target")
        if not isinstance(features, Tensor) or features.ndim < 2 or features.shape[:1] != target.shape[:1]:
            given = tuple(features.shape) if isinstance(features, Tensor) else f"a {type(features).__name__}"
            raise InputError(
                f"the backbone gave {given} for targets of shape {tuple(target.shape)}; "
                "it must return one tensor, with a row of features for each."
            )
        own = (tuple(features.shape[1:]), tuple(target.shape[1:]))
        if own != (shapes := shapes or own):
            raise InputError(f"a row's features and target have the shapes {shapes}, and then {own}; pool or pad them.")
        # Copies, since a view would keep all of the backbone's output, or a worker's shared memory.
        dtype = torch.float32 if features.dtype == torch.bfloat16 else features.dtype
        yield features.to("cpu", dtype, copy=True), target.to("cpu", copy=True)
    if shapes is None:
        raise InputError("the loader gave no batch; give one that has rows, and that is not used up.")


def _placed_like(inputs: Tensor, like: Tensor | None) -> Tensor:
    """On the backbone's device and, if both are floats, in its type."""
    if like is None:
        return inputs
    inputs = to_device(inputs, like.device)
    return inputs.to(like.dtype) if inputs.is_floating_point() and like.is_floating_point() else inputs


def _of_how_many(loader: Iterable[Any]) -> str:
    with suppress(TypeError):  # which a DataLoader over an iterable data set raises
        if isinstance(loader, Sized):
            return f" of {len(loader):,}"
    return ""


def _joined(parts: list[Tensor]) -> Tensor:
    """As `torch.cat`, but each part is freed once it is copied."""
    stop = sum(map(len, parts))
    whole = parts[0].new_empty(stop, *parts[0].shape[1:])
    while parts:
        part = parts.pop()
        whole[stop - len(part) : stop], stop = part, stop - len(part)
    return whole


def _written(parts: Iterator[Tensor], path: Path) -> Tensor:
    """NumPy pads a header so that the number of rows can be filled in afterwards."""
    first, rows = next(parts).contiguous(), 0
    header = np.lib.format.header_data_from_array_1_0(first.numpy()) | {"fortran_order": False}
    with atomically(path) as draft, draft.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for part in chain([first], parts):
            file.write(part.to(first.dtype).numpy().tobytes())
            rows += len(part)
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, header | {"shape": (rows, *first.shape[1:])})
    return torch.from_numpy(np.load(path, mmap_mode="c"))
