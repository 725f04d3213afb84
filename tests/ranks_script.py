"""Run by test_distributed.py under torchrun, in two processes. Each checks its result against one process's."""

import itertools
import os

import pytest
import torch
from helpers import blobs, near
from lightning.pytorch import Trainer
from torch import distributed
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy

import manyheads as mh
from manyheads.solver import problem
from manyheads.training import ClassifierModule


def exact_fit_on_uneven_shares(method, rank):
    features, target = blobs(300, 20, multilabel=method == "multilabel", distance=0.5)
    features[:, 0] += 1e3
    second = (torch.arange(300) > 200) & (torch.arange(300) % 4 != 3)  # which lacks class 3
    own, weight = second if rank else ~second, torch.linspace(0.5, 2, 300)
    results = [
        mh.fit(
            mh.METHODS[method](20, 4),
            features[rows],
            target[rows],
            sample_weight=weight[rows],
            l2=0.01,
            tol=1e-12,
            distributed=shared,
        )
        for rows, shared in ((own, True), (slice(None), False))
    ]
    assert results[0].converged
    near(results[0].objective, results[1].objective, 1e-10)
    near(results[0].weight, results[1].weight, 1e-4)

    lassos = [
        mh.fit(mh.METHODS[method](20, 4), features[rows], target[rows], l1=0.02, l2=0, distributed=shared)
        for rows, shared in ((own, True), (slice(None), False))
    ]
    near(lassos[0].objective, lassos[1].objective, 1e-4)

    chosen = mh.fit(mh.METHODS[method](20, 4), features[own], target[own], distributed=True)
    weights = [torch.empty_like(chosen.weight) for _ in range(2)]
    distributed.all_gather(weights, chosen.weight.contiguous())
    near(*weights, 0)


def a_rank_with_no_rows(rank):
    features, target = blobs()
    rows = slice(0 if rank else None)
    shared = mh.fit(mh.SoftmaxHead(5, 4), features[rows], target[rows], l2=0.01, distributed=True)
    near(shared.objective, mh.fit(mh.SoftmaxHead(5, 4), features, target, l2=0.01, distributed=False).objective, 1e-4)


class Network(torch.nn.Module):
    def __init__(self, method, budget):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = torch.nn.Linear(5, 6), mh.METHODS[method](6, 4, memory_budget=budget)

    def forward(self, features, target, denominator=None):
        return self.head.loss(self.body(features).tanh(), target, denominator=denominator)


def ddp_gradients(method, budget, rank, first_share):
    features, target = blobs(30, multilabel=method == "multilabel")
    target = target.long()
    target[:4] = -100
    alone, wrapped = Network(method, budget), torch.nn.parallel.DistributedDataParallel(Network(method, budget))
    alone(features, target).backward()
    rows = slice(first_share, None) if rank else slice(first_share)
    wrapped(features[rows], target[rows], denominator=26 / 2).backward()
    for one, other in zip(alone.parameters(), wrapped.parameters(), strict=True):
        near(other.grad, one.grad, 1e-6)


def padded_test_rows_count_once():
    head = mh.SoftmaxHead(2, 2, bias=False)
    head.weight.data = torch.eye(2)
    rows = DataLoader(TensorDataset(torch.eye(2)[[0, 0, 0]], torch.tensor([0, 1, 1])))
    trainer = Trainer(accelerator="cpu", devices=2, strategy="ddp", logger=False, enable_progress_bar=False)
    module = ClassifierModule(head, metrics={"own": MulticlassAccuracy(2, average="micro")})
    (figures,) = trainer.test(module, rows, verbose=False)
    near([figures["test_accuracy"], figures["test_own"]], [1 / 3, 1 / 3], 1e-6)


def a_fit_must_be_told_who_shares_it(rank):
    features, target = blobs()
    own_group = [distributed.new_group([member]) for member in range(2)][rank]
    if rank == 0:
        with pytest.raises(mh.InputError, match="distributed=True"):
            mh.fit(mh.SoftmaxHead(5, 4), features, target)
    rows = slice(100 + 50 * rank)
    in_group, alone = (
        mh.fit(mh.SoftmaxHead(5, 4), features[rows], target[rows], distributed=choice) for choice in (own_group, False)
    )
    near(in_group.weight, alone.weight, 0)


def one_ranks_bad_input_is_raised_on_all(rank):
    features, target = blobs()
    holed = features.index_fill(0, torch.tensor(7), torch.nan)
    good = {"head": mh.SoftmaxHead(5, 4), "features": features, "target": target, "validation": (features, target)}
    faults = [
        ({"features": holed}, "row 7, column 0"),
        ({"validation": (holed, target)}, "validation features: row 7"),
        ({"target": target + 1}, "target holds 4"),
        ({"features": features[:, :3]}, "reads 5"),
        ({"l2": -1}, "l2 is -1"),
        ({"tol": 0.01}, "tol is 0.0001 on rank 0 and 0.01 on rank 1"),
        ({"head": mh.SoftmaxHead(5, 6)}, "the head is"),
        ({"validation": None}, "whether validation is given"),
    ]
    for fault, words in faults:
        with pytest.raises(mh.InputError, match=words):
            mh.fit(**good | (fault if rank else {}), distributed=True)


def fully_sharded_head(method, budget, variant, rank):
    """The ranks have different numbers of blocks."""
    alone, sharded = Network(method, None), Network(method, budget)
    if variant == "hooked":
        for network in (alone, sharded):
            network.head.register_forward_hook(lambda module, inputs, scores: scores.tanh())
    if variant == "wrapped":
        for network in (alone, sharded):
            layer = torch.nn.Linear(6, network.head.out_features)
            layer.load_state_dict(network.head.state_dict())
            layer.register_forward_hook(lambda module, inputs, scores: scores.tanh())
            network.head = type(network.head).from_linear(layer, memory_budget=network.head.memory_budget)
        fully_shard(sharded.head.wrapped_layer)
    fully_shard(sharded.head, reshard_after_forward=True)
    if variant == "registered":
        register_fsdp_forward_method(sharded.head, "loss")
    fully_shard(sharded)
    features, target = blobs(30, multilabel=method == "multilabel")
    rows = slice(3, None) if rank else slice(3)
    for _ in range(2):
        expected, loss = alone(features, target), sharded(features[rows], target[rows], denominator=30 / 2)
        expected.backward()
        loss.backward()
    distributed.all_reduce(loss := loss.detach())
    near(loss / 2, expected, 1e-6)
    for one, other in zip(alone.parameters(), sharded.parameters(), strict=True):
        near(other.grad.full_tensor(), one.grad, 1e-6)

    alone.head.temperature = 2.0
    sharded.head.temperature.fill_(2)
    hidden = torch.randn(30, 6)[rows]
    near(sharded.head.predict_proba(hidden), alone.head.predict_proba(hidden), 1e-6)
    with pytest.raises(mh.InputError, match=r"DTensor|a hook"):
        mh.fit(sharded.head, hidden, target[rows], distributed=True)


def a_head_that_is_sharded_alone():
    torch.manual_seed(0)
    head, (features, target) = mh.SoftmaxHead(5, 5, memory_budget=100), blobs()
    expected = torch.nn.functional.cross_entropy(head(features), target)
    (gradient,) = torch.autograd.grad(expected, head.weight)
    loss = fully_shard(head).loss(features, target)
    loss.backward()
    near(loss, expected, 1e-6)
    near(head.weight.grad.full_tensor(), gradient, 1e-6)


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    for small in (problem._SMALL_ENTRIES, 0):
        problem._SMALL_ENTRIES = small
        for method in mh.METHODS:
            exact_fit_on_uneven_shares(method, rank)
    a_rank_with_no_rows(rank)
    for method in mh.METHODS:
        for budget, first_share in ((None, 9), (100, 9), (100, 4)):
            ddp_gradients(method, budget, rank, first_share)
    a_fit_must_be_told_who_shares_it(rank)
    one_ranks_bad_input_is_raised_on_all(rank)
    a_head_that_is_sharded_alone()
    for method in mh.METHODS:
        for budget, variant in itertools.product((None, 100, 400), ("plain", "hooked", "wrapped", "registered")):
            fully_sharded_head(method, budget, variant, rank)
    padded_test_rows_count_once()
    print(f"rank {rank} agrees", flush=True)
    distributed.barrier()
    os._exit(0)  # torch's caches hold the group, whose threads can abort an interpreter that is shutting down
