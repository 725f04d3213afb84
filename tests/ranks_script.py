"""Run by test_distributed.py under torchrun, in two processes. Each checks its result against one process's."""

import torch
from helpers import blobs, near
from lightning.pytorch import Trainer
from torch import distributed
from torch.utils.data import DataLoader, TensorDataset

import manyheads as mh
from manyheads.solver import objective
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

    chosen = mh.fit(mh.METHODS[method](20, 4), features[own], target[own])
    weights = [torch.empty_like(chosen.weight) for _ in range(2)]
    distributed.all_gather(weights, chosen.weight.contiguous())
    near(*weights, 0)


def a_rank_with_no_rows(rank):
    features, target = blobs()
    rows = slice(0 if rank else None)
    shared = mh.fit(mh.SoftmaxHead(5, 4), features[rows], target[rows], l2=0.01)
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
    near(trainer.test(ClassifierModule(head), rows, verbose=False)[0]["test_accuracy"], 1 / 3, 1e-6)


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    for small in (objective._SMALL_PROBLEM, 0):
        objective._SMALL_PROBLEM = small
        for method in mh.METHODS:
            exact_fit_on_uneven_shares(method, rank)
    a_rank_with_no_rows(rank)
    for method in mh.METHODS:
        for budget, first_share in ((None, 9), (100, 9), (100, 4)):
            ddp_gradients(method, budget, rank, first_share)
    padded_test_rows_count_once()
    print(f"rank {rank} agrees")
    distributed.destroy_process_group()
