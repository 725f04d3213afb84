"""`mh.embed`, and the callback that probes with it."""

import numpy as np
import pytest
import torch
from helpers import blobs, near, quiet_trainer
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import manyheads as mh
from manyheads.training import ClassifierModule, LinearProbe


def network():
    return nn.Sequential(nn.Linear(5, 6), nn.BatchNorm1d(6), nn.Dropout())


def loader(seed=0, **options):
    return DataLoader(TensorDataset(*blobs(seed=seed)), 32, **options)


@pytest.mark.parametrize("out", [None, "deep/features.npy"])
def test_features_are_those_of_evaluation_mode_and_each_mode_returns(in_tmp, out):
    backbone = network()
    backbone[1].eval()
    features, target = mh.embed(backbone, iter(loader()), out=out)
    assert [module.training for module in backbone.modules()] == [True, True, False, True]
    near(features, backbone.eval()(blobs()[0]), 1e-6)
    assert torch.equal(target, blobs()[1])
    assert not features.requires_grad
    if out:
        near(np.load(out), features, 0)
        with pytest.raises(mh.InputError, match=r"exists already|ends in \.npy"):
            mh.embed(backbone, loader(), out=out)


def test_dict_batches_and_bfloat16():
    class Sum(nn.Module):
        def forward(self, one, other):
            return (one + other).bfloat16()

    features, target = mh.embed(Sum(), [{"one": torch.ones(2, 3), "other": torch.ones(2, 3), "labels": [4, 5]}] * 2)
    assert (features.dtype, features.tolist(), target.tolist()) == (torch.float32, [[2] * 3] * 4, [4, 5, 4, 5])


def test_bad_batches_are_named_and_leave_no_file(in_tmp):
    rows, backbone = torch.ones(2, 3), nn.Identity()
    for batches, message in [
        ([], "no batch"),
        ([rows], "features, target"),
        ([(rows, ["cat", "dog"])], "target must be"),
        ([(rows, [1])], "a row of features for each"),
        ([(rows, [1, 2]), (rows[:, 1:], [1, 2])], "pool or pad"),
    ]:
        with pytest.raises(mh.InputError, match=message):
            mh.embed(backbone, batches, out="features.npy")
        assert backbone.training
        assert not list(in_tmp.iterdir())


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "64-true"])
def test_the_probe_reports_scikit_learns_accuracy_and_leaves_training_alone(precision):
    weights = []
    for probes in (0, 1):
        shared = loader(shuffle=True, generator=torch.Generator().manual_seed(0))
        callbacks = [LinearProbe(shared, loader(1), "backbone", l2=1 / 200)] * probes
        torch.manual_seed(0)
        module = ClassifierModule(mh.SoftmaxHead(6, 4), network())
        options = {"logger": False, "enable_checkpointing": False, "accelerator": "cpu", "precision": precision}
        trainer = quiet_trainer(max_epochs=2, callbacks=callbacks, **options)
        trainer.fit(module, shared)
        weights.append(module.head.weight)
    near(*weights, 0)
    (train, target), (test, labels) = (mh.embed(module.backbone.float(), loader(seed)) for seed in (0, 1))
    near(trainer.callback_metrics["probe_accuracy"], LogisticRegression().fit(train, target).score(test, labels), 0.011)
