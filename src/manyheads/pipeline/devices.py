"""Where a run takes place: its device and, under torchrun, its process group."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module

import torch
from torch import distributed

from manyheads._utils.ranks import Ranks
from manyheads.errors import InputError


def chosen_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("device is 'cuda', but torch finds no GPU. Use device=cpu, or install a CUDA build of torch.")
    if name == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


@contextmanager
def process_group(device: torch.device) -> Iterator[Ranks]:
    """Join the other processes that torchrun started, if it started this one.

    Nothing may hold the group at the end. Its threads would live on, and abort a process that is shutting down.
    """
    if distributed.is_torchelastic_launched():
        import_module("torch.distributed.nn")  # imported later, it would hold the group in its default arguments
        if device.type == "cuda":
            torch.cuda.set_device(device)
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield replace(Ranks.current(), device=device)
    finally:
        if distributed.is_initialized():
            gc.collect()  # a finished DistributedDataParallel holds it too
            distributed.destroy_process_group()
