import copy
from functools import partial

import numpy as np
import pytest
import torch
from helpers import blobs, near, quiet_trainer
from torch.utils.data import DataLoader, TensorDataset

import manyheads as mh
from manyheads.data import Dataset, Split
from manyheads.training import ClassifierModule, DataModule, warm_cosine


def trainer(**settings):
    return quiet_trainer(accelerator="cpu", logger=False, enable_checkpointing=False, **settings)


@pytest.mark.parametrize("method", mh.METHODS)
def test_sgd_approaches_the_exact_optimum(method):
    head = mh.METHODS[method](5, 4)
    (features, target), weight = blobs(multilabel=head.multilabel), torch.rand(200) + 0.5
    module = ClassifierModule(
        head, l2=0.01, optimizer=partial(torch.optim.Adam, lr=0.1), scheduler=warm_cosine, label_smoothing=0.1
    )
    trainer(max_epochs=60, limit_val_batches=0).fit(
        module, DataModule(Dataset("abcd", Split(features, target, weight), test_fraction=0), 50, val_fraction=0)
    )
    options = {"sample_weight": weight, "label_smoothing": 0.1}
    reached = head.loss(features, target, **options) + 0.01 / 2 * head.weight.square().sum()
    assert 0 < reached / mh.fit(head, features, target, l2=0.01, **options).objective - 1 < 2e-3


def test_any_backbone_ordinary_loaders_sequences_and_checkpoints(tmp_path):
    tokens = torch.randint(6, (40, 5))
    target = tokens.masked_fill(tokens == 5, -100) % 3 * (tokens != 5) - 100 * (tokens == 5)
    loader = DataLoader(TensorDataset(tokens, target), batch_size=10)
    module = ClassifierModule(
        mh.SoftmaxHead(8, 3), torch.nn.Embedding(6, 8), optimizer=partial(torch.optim.Adam, lr=0.1)
    )
    module.head.temperature = 3.0
    (fitter := trainer(max_epochs=5)).fit(module, loader, loader)
    assert fitter.test(module, loader, verbose=False)[0]["test_accuracy"] == 1
    assert module.evaluations["test"].figures["rows"] == (tokens != 5).sum()
    assert module.head.temperature == 1

    fitter.save_checkpoint(tmp_path / "a.ckpt")
    parts = {"head": mh.SoftmaxHead(8, 3), "backbone": torch.nn.Embedding(6, 8)}
    near(
        ClassifierModule.load_from_checkpoint(tmp_path / "a.ckpt", weights_only=True, **parts)(tokens),
        module(tokens),
        0,
    )


def test_weights_and_soft_targets_in_several_loaders():
    head, (features, target), weight = mh.SoftmaxHead(5, 4), blobs(), torch.rand(200) * (torch.arange(200) < 150)
    soft = torch.randn(200, 4).softmax(-1)
    loaders = [DataLoader(TensorDataset(*parts), 64) for parts in ((features, target, weight), (features, soft))]
    module = ClassifierModule(head)
    logged = trainer().test(module, loaders, verbose=False)[0]
    near(logged["test_loss"], head.loss(features, target, sample_weight=weight), 1e-5)
    near(logged["test1_log_loss"], head.loss(features, soft), 1e-5)
    assert module.evaluations["test"].figures["rows"] == 150


def test_a_checkpoint_holds_the_objective(tmp_path):
    options = {"class_weight": np.array([1.0, 2, 3, 4]), "label_smoothing": np.float64(0.1), "ignore_index": 0}
    module, batch = ClassifierModule(mh.SoftmaxHead(5, 4), l2=0.1, **options), blobs()
    (fitter := trainer(max_epochs=1)).fit(module, DataLoader(TensorDataset(*batch), 100))
    fitter.save_checkpoint(tmp_path / "a.ckpt")
    opened = ClassifierModule.load_from_checkpoint(tmp_path / "a.ckpt", weights_only=True, head=mh.SoftmaxHead(5, 4))
    opened.trainer = fitter
    expected = module.head.loss(*batch, **options) + 0.1 / 2 * module.head.weight.square().sum()
    near(opened.training_step(batch, 0), expected, 1e-6)


def test_a_split_keeps_soft_and_unknown_labels():
    near(Split(torch.zeros(1, 2), [[0.1, 0, -100, 0.9]]).target, [[0.1, 0, -100, 0.9]], 0)
    with pytest.raises(mh.InputError, match=r"target holds 0\.5"):
        Split(torch.zeros(2, 2), [1, 0.5])


class Masked(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.layer = torch.nn.BatchNorm1d(5).requires_grad_(False), torch.nn.Linear(5, 5)

    def forward(self, values, mask):
        return self.layer(self.frozen(values) * mask)


def fit_on(module, batches, validates=True, epochs=1):
    trainer = quiet_trainer(max_epochs=epochs, logger=False, enable_checkpointing=False, accelerator="cpu")
    loader = torch.utils.data.DataLoader(batches, batch_size=None)
    trainer.fit(module, loader, loader if validates else None)
    return trainer


def test_dict_batches_a_frozen_part_and_a_rate_for_each():
    (features, target), mask, weight = blobs(), torch.rand(200, 5), torch.rand(200)
    module = ClassifierModule(
        mh.SoftmaxHead(5, 4), Masked(), optimizer=partial(torch.optim.SGD, lr=0.5), backbone_lr=0.1
    )
    twin = copy.deepcopy(module).eval()
    twin.head.loss(twin.backbone(features, mask), target, sample_weight=weight).backward()
    batch = {"values": features, "mask": mask, "labels": target, "sample_weight": weight}
    trainer = fit_on(module, [batch])
    for name, rate in (("head.weight", 0.5), ("backbone.layer.weight", 0.1)):
        before = twin.get_parameter(name)
        near(module.get_parameter(name), before - rate * before.grad, 1e-6)
    assert module.backbone.frozen.num_batches_tracked == 0
    (said,) = trainer.predict(module, torch.utils.data.DataLoader([batch], batch_size=None))
    near(said, module.head.predict(module.backbone(features, mask)), 0)
    module.backbone.frozen.requires_grad_(True)
    fit_on(module, [batch])
    assert module.backbone.frozen.num_batches_tracked == 1
    with pytest.raises(mh.InputError, match="give just one of 'target'"):
        fit_on(module, [{"features": features, "y": target}])


@pytest.mark.parametrize("validates", [True, False])
def test_a_plateau_lowers_the_rate_once_an_epoch(validates):
    scheduler = partial(torch.optim.lr_scheduler.ReduceLROnPlateau, patience=0, threshold=0.9)
    module = ClassifierModule(mh.SoftmaxHead(5, 4), torch.nn.Linear(5, 5).requires_grad_(False), scheduler=scheduler)
    trainer = fit_on(module, [dict(zip(("features", "target"), blobs(), strict=True))] * 3, validates, epochs=3)
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(1e-5)
