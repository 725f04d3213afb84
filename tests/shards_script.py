"""Run by torchrun: heads whose weight is sharded over the classes, each held to one process's results."""

import copy
import itertools
import os

import pytest
import torch
from helpers import Watch, near
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import manyheads as mh


def pair(mesh, kind, classes, **options):
    torch.manual_seed(0)
    alone = kind(5, classes, dtype=torch.float64, **options)
    return alone, parallelize_module(copy.deepcopy(alone), mesh, ColwiseParallel())


def agree(alone, sharded, work, features):
    results = []
    for head in (alone, sharded):
        head.zero_grad()
        values = work(head, leaf := features.clone().requires_grad_())
        (values * torch.linspace(1, 2, values.numel()).view_as(values)).sum().backward()
        gradients = [one.grad.full_tensor() if head is sharded else one.grad for one in head.parameters()]
        results.append([values, leaf.grad, *gradients])
    for one, other in zip(*results, strict=True):
        near(other, one, 1e-9)


def losses_and_predictions(mesh, kind, classes, budget):
    alone, sharded = pair(mesh, kind, classes, memory_budget=budget, softcap=3.0, logit_scale=2.0)
    features, target = torch.randn(2, 6, 5, dtype=torch.float64), torch.randint(classes, (2, 6))
    target[0, :2], soft, weights = -100, torch.rand(2, 6, classes).double(), torch.rand(classes).double()
    target = mh.LabelIndices(target[..., None]) if alone.multilabel else target
    options = {"label_smoothing": 0.1, "sample_weight": torch.rand(2, 6).double()}
    options |= {"class_weight": weights, "z_loss": 0.1} if kind is mh.SoftmaxHead else {"pos_weight": weights}
    for work in (
        lambda head, x: head.loss(x, target),
        lambda head, x: head.loss(x, target, "none", **options),
        lambda head, x: head.loss(x, soft),
        lambda head, x: torch.stack(head.log_prob(x, target, temperature=0.7, return_entropy=True)),
        lambda head, x: head.entropy(x),
    ):
        agree(alone, sharded, work, features)
    for head in (alone, sharded):
        head.temperature = 2.0
        mh.set_priors(head, weights, trained_on=weights.flip(0))
    agree(alone, sharded, lambda head, x: head.log_prob(x, target), features)
    for k in (1, classes - 1):
        near(torch.stack(sharded.predict_top_k(features, k)), torch.stack(alone.predict_top_k(features, k)), 1e-9)
    near(sharded.predict_proba(features), alone.predict_proba(features), 1e-9)
    near(sharded.predict(features), alone.predict(features), 0)


def ties_and_a_shard_that_is_ruled_out(mesh):
    alone = mh.SoftmaxHead(5, 7, dtype=torch.float64)
    alone.weight.data.zero_()
    alone.bias.data = torch.tensor([0, 1, 1, 0, *[-torch.inf] * 3]).double()
    sharded, features = parallelize_module(copy.deepcopy(alone), mesh, ColwiseParallel()), torch.ones(2, 5).double()
    assert sharded.predict_top_k(features, 6).indices.tolist() == [[1, 2, 0, 3, 4, 5]] * 2
    agree(alone, sharded, lambda head, x: sum(head.log_prob(x, torch.arange(2), return_entropy=True)), features)


def a_bare_weight_that_no_rank_holds_whole(mesh):
    torch.manual_seed(0)
    features, weight, target = torch.randn(20, 32), torch.randn(1001, 32), torch.randint(1001, (20,))
    sharded = distribute_tensor(weight, mesh, [Shard(0)]).requires_grad_()
    with Watch() as watch:
        (loss := mh.linear_cross_entropy(features, sharded, target)).backward()
    assert watch.largest <= 501 * 32
    near(loss, torch.nn.functional.cross_entropy(features @ weight.T, target), 1e-5)
    scale = torch.tensor(0.5, requires_grad=True)
    slopes = [mh.linear_cross_entropy(features, one, target, logit_scale=scale) for one in (sharded, weight)]
    near(*(torch.autograd.grad(loss, scale)[0] for loss in slopes), 1e-4)
    rank = mesh.get_local_rank()
    is_last, table = torch.arange(20) == 19, torch.nn.functional.one_hot(target, 1001).float()
    for rows, labels in (
        (features.roll(rank, 0), target),  # with the same norm
        (features.roll(rank, 0).masked_fill(is_last[:, None], 1e30), target),
        (features, target.roll(rank)),
        (features, target.where(~is_last, 999 + rank)),
        (features, table.where(~is_last[:, None], rank * table)),
    ):
        with pytest.raises(mh.InputError, match="different rows"):
            mh.linear_cross_entropy(rows, sharded, labels)
    soft = torch.rand(20, 1001, requires_grad=True)
    losses = [mh.linear_cross_entropy(features, one, soft) for one in (sharded, weight)]
    near(*(torch.autograd.grad(loss, soft)[0] for loss in losses), 1e-5)


def sequence_parallel_input(mesh):
    torch.manual_seed(0)
    alone, features, target = mh.SoftmaxHead(5, 7), torch.randn(2, 8, 5, requires_grad=True), torch.randint(7, (2, 8))
    layer = parallelize_module(copy.deepcopy(alone), mesh, ColwiseParallel(input_layouts=Shard(1)))
    for head in (layer, mh.SoftmaxHead.from_linear(layer)):
        own = features.detach().chunk(mesh.size(), 1)[mesh.get_local_rank()].requires_grad_()
        (loss := head.loss(own, target)).backward()
        near(loss, expected := alone.loss(features, target), 1e-6)
        near(own.grad, torch.autograd.grad(expected, features)[0].chunk(mesh.size(), 1)[mesh.get_local_rank()], 1e-6)


def with_fsdp_across_the_other_dimension(grid):
    alone, sharded = pair(grid["classes"], mh.SoftmaxHead, 7, memory_budget=200)
    fully_shard(sharded, mesh=grid["rows"])
    features, target, count = torch.randn(8, 5).double(), torch.randint(7, (8,)), grid["rows"].size()
    own = slice(grid["rows"].get_local_rank(), None, count)
    alone.loss(features, target).backward()
    sharded.loss(features[own], target[own], denominator=8 / count).backward()
    near(sharded.weight.grad.full_tensor(), alone.weight.grad, 1e-9)
    near(sharded.predict_top_k(features[own], 2).indices, alone.predict_top_k(features[own], 2).indices, 0)
    student = mh.SoftmaxHead(5, 7, memory_budget=200)
    near(student.kl_div(features, sharded, features), student.kl_div(features, alone, features), 1e-6)


def what_needs_whole_rows_is_refused(mesh):
    features, target = torch.randn(4, 5), torch.arange(4)
    (_, pairs), (_, cosine), (teacher, head) = (
        pair(mesh, kind, 4) for kind in (mh.OneVsOneHead, mh.CosineHead, mh.SoftmaxHead)
    )
    for mistake in (
        lambda: pairs.loss(features, target),
        lambda: pairs.log_prob(features, target),
        lambda: cosine.loss(features, target),
        lambda: head.kl_div(features, teacher, features),
    ):
        with pytest.raises(mh.InputError, match="tensor-parallel plan"):
            mistake()
    with pytest.raises(mh.InputError, match="no second derivatives"):
        torch.autograd.grad(head.loss(features, target), head.weight, create_graph=True)
    with pytest.raises(mh.InputError, match="to_dense"):
        head.loss(features.to_sparse(), target)
    head.register_forward_hook(lambda module, inputs, scores: 2 * scores)
    with pytest.raises(mh.InputError, match="a hook"):
        head.loss(features, target)


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    grid = init_device_mesh("cpu", (distributed.get_world_size() // 2, 2), mesh_dim_names=("rows", "classes"))
    mesh, kinds = grid["classes"], (mh.SoftmaxHead, mh.OneVsRestHead, mh.MultiLabelHead, mh.FocalHead)
    for kind, (classes, budget) in itertools.product(kinds, ((6, None), (7, 300))):
        losses_and_predictions(mesh, kind, classes, budget)
    ties_and_a_shard_that_is_ruled_out(mesh)
    a_bare_weight_that_no_rank_holds_whole(mesh)
    sequence_parallel_input(mesh)
    with_fsdp_across_the_other_dimension(grid)
    what_needs_whole_rows_is_refused(mesh)
    print(f"rank {distributed.get_rank()} agrees", flush=True)
    distributed.barrier()
    os._exit(0)  # torch's caches hold the group, whose threads can abort an interpreter that is shutting down
