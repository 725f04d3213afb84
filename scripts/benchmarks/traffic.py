"""What the bounded loss moves through a GPU's memory beside its three products, counted with no GPU.

python scripts/benchmarks/traffic.py [LOSS ...]

The eager operators are counted on meta tensors, at full size. The compiled kernel is counted by the compiler itself,
on a small block on the CPU. See docs/benchmarks.md.
"""

import argparse
import logging
import weakref
from unittest import mock

import torch
from measure import print_row
from torch._inductor import metrics
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import manyheads as mh
from manyheads.losses import compiled, fused
from manyheads.losses.rules import row_shape
from manyheads.losses.tasks import OneHotTask

ROWS, FEATURES, CLASSES, BUDGET = 16_384, 2048, 128_256, 2**30
PRODUCTS = ("mm", "addmm", "addmm_", "bmm")
INDEXED_WRITES = ("scatter_", "scatter_add_", "index_put_", "index_add_")
LOSSES = {
    "softmax": (mh.SoftmaxHead, {}),
    "softmax, soft-cap and z-loss": (mh.SoftmaxHead, {"softcap": 30.0, "z_loss": 1e-4}),
    "sigmoid": (mh.MultiLabelHead, {}),
    "one-vs-rest": (mh.OneVsRestHead, {}),
    "focal": (mh.FocalHead, {}),
}


class Traffic(TorchDispatchMode):
    """The bytes that operators other than products read and write, the launches, and the peak of new memory."""

    def __init__(self):
        super().__init__()
        self.bytes = self.launches = self.held = self.peak = 0
        self.operands_of_products = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.overloadpacket.__name__, kwargs or {}
        # torch 2.11 has no meta kernel for a product that adds up in float32.
        result = kwargs["out"] if function is torch.ops.aten.addmm.dtype_out else function(*args, **kwargs)
        if not any(value.alias_info for value in function._schema.returns) and name != "_unsafe_view":
            for tensor in tensors_in(result):
                self._hold(tensor.untyped_storage())
        if not (function.is_view or "empty" in name or name == "_unsafe_view"):
            self.launches += 1
            if name in PRODUCTS:
                self.operands_of_products += [
                    (one.shape, one.stride(), one.storage_offset()) for one in tensors_in(args[-2:])
                ]
            else:
                self.bytes += sum(map(distinct_bytes, self._touched(name, args, result)))
        return result

    @staticmethod
    def _touched(name, args, result):
        if name in INDEXED_WRITES:
            return tensors_in(args[1:]) * 2
        if name in ("gather", "index", "index_select"):
            return tensors_in(result) * 2
        overwrites = name in ("copy_", "zero_", "fill_") or name.endswith("_like") or name.startswith("new_")
        return tensors_in((args[1:] if overwrites else args, result))

    def _hold(self, storage):
        self.held += storage.nbytes()
        self.peak = max(self.peak, self.held)
        weakref.finalize(storage, self._release, storage.nbytes())

    def _release(self, size):
        self.held -= size


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided]


def distinct_bytes(tensor):
    sizes = [size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]
    return torch.Size(sizes).numel() * tensor.itemsize


def task_for(name, rows, classes, device):
    kind, shaping = LOSSES[name]
    head, target = kind(1, classes, device=device), torch.arange(rows, device=device) % classes
    return head.task(target if not head.multilabel else mh.LabelIndices(target[:, None]), (rows,)).shaped(**shaping)


def walk_traffic(name, is_compiled, rows=ROWS, width=FEATURES, classes=CLASSES, budget=BUDGET, summed=True):
    """Of forward and backward in bfloat16. A compiled kernel is left out, and the labels' dense table is not."""
    like = {"device": "meta", "dtype": torch.bfloat16, "requires_grad": True}
    features, weight, task = (
        torch.empty(rows, width, **like),
        torch.empty(classes, width, **like),
        task_for(name, rows, classes, "meta"),
    )
    if LOSSES[name][0].multilabel:  # a meta tensor cannot be sparse, so a block's table comes from indices
        task = OneHotTask(task.loss, torch.empty(rows, dtype=torch.long, device="meta"), task.weight, classes)

    def kernel(loss, scores, *_):
        losses = scores.new_empty(len(scores), *row_shape(loss), dtype=torch.float32)
        return losses, scores.new_empty_strided(scores.shape, scores.stride())

    with (
        mock.patch.object(fused, "is_worth_compiling", return_value=is_compiled),
        mock.patch.object(fused, "compiled_losses", kernel),
        Traffic() as traffic,
    ):
        torch.autograd.grad(fused.fused_loss(features, weight, None, task, budget, summed).sum(), [features, weight])
    return traffic


def kernel_bytes(name, rows=96, classes=4096):
    """For each logit in bfloat16."""
    task, scores = task_for(name, rows, classes, "cpu"), torch.randn(rows, classes).bfloat16()
    torch.compiler.reset()
    metrics.reset()
    torch._logging.set_logs(inductor_metrics=True)  # without which nothing is counted
    logging.getLogger("torch._inductor.compile_fx.__inductor_metrics").addFilter(lambda record: False)
    try:
        with torch._inductor.config.patch(fx_graph_cache=False):
            compiled.run_kernel(task.loss, scores, task.compact_target(slice(None)), torch.ones(rows, 1))
    finally:
        torch._logging.set_logs()
    return metrics.num_bytes_accessed / scores.numel()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("losses", nargs="*", default=LOSSES)
    print_row("Loss", "Eager", "Compiled: the kernel", "the rest", "in all", "Launches", "Peak memory", header=True)
    for name in parser.parse_args().losses:
        eager, around, inside = walk_traffic(name, False), walk_traffic(name, True), kernel_bytes(name)
        rest = around.bytes / (ROWS * CLASSES)
        figures = (f"{eager.bytes / (ROWS * CLASSES):.0f}", f"{inside:.1f}", f"{rest:.1f}", f"**{inside + rest:.1f}**")
        print_row(name, *figures, around.launches, f"{around.peak / 2**20:,.0f} MiB")
