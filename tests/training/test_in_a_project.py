"""ClassifierModule and DataModule under the tools of someone else's training script."""

import copy
import sys
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from helpers import blobs, near, quiet_trainer
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import EMAWeightAveraging, LambdaCallback
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.tuner import Tuner
from pretend_device import PretendDevice
from sklearn import metrics as reference
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MinMaxMetric, classification

import manyheads as mh
from manyheads import data
from manyheads.training import ClassifierModule, DataModule

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SGD = partial(torch.optim.SGD, lr=0.1)


def trainer(**settings):
    return quiet_trainer(**{"accelerator": "cpu", "logger": False, "enable_checkpointing": False} | settings)


def loader(*parts):
    return DataLoader(TensorDataset(*parts or blobs()), 50)


def test_a_compiled_module_trains_and_validates_as_a_plain_one():
    torch.compiler.reset()
    plain = ClassifierModule(mh.SoftmaxHead(8, 4), torch.nn.Linear(5, 8))
    for module in (compiled := torch.compile(copy.deepcopy(plain), backend="aot_eager"), plain):
        trainer(max_epochs=2, num_sanity_val_steps=2).fit(module, loader(), loader())
    assert compiled.history[1] == pytest.approx(plain.history[1], abs=1e-5)


SCHEDULERS = [
    (partial(lr_scheduler.StepLR, step_size=2), "epoch", {}),
    (partial(lr_scheduler.CosineAnnealingLR, T_max=4), "epoch", {}),
    (lr_scheduler.CosineAnnealingLR, None, {"T_max": 16}),
    (partial(lr_scheduler.OneCycleLR, max_lr=0.5), None, {"total_steps": 16}),
    (partial(lr_scheduler.OneCycleLR, max_lr=0.5, total_steps=32), "step", {}),
    (partial(lr_scheduler.ExponentialLR, gamma=0.9), "step", {}),
    (partial(transformers.get_linear_schedule_with_warmup, num_warmup_steps=3), None, {"num_training_steps": 16}),
    (partial(transformers.get_constant_schedule_with_warmup, num_warmup_steps=3), "step", {}),
    (partial(transformers.get_scheduler, "cosine", num_warmup_steps=3), None, {"num_training_steps": 16}),
    (partial(transformers.get_scheduler, name="linear", num_warmup_steps=3), None, {"num_training_steps": 16}),
    (lambda optimizer, steps: lr_scheduler.LinearLR(optimizer, total_iters=steps), None, {"steps": 16}),
]


@pytest.mark.parametrize(("make", "interval", "length"), SCHEDULERS)
def test_a_scheduler_gives_the_rates_that_it_would_in_a_plain_loop(make, interval, length):
    rates, expected = [], []
    note = LambdaCallback(on_train_batch_start=lambda one, *_: rates.append(one.optimizers[0].param_groups[0]["lr"]))
    module = ClassifierModule(mh.SoftmaxHead(5, 4), optimizer=SGD, scheduler=make, scheduler_interval=interval)
    trainer(max_epochs=4, callbacks=[note]).fit(module, loader())
    scheduler = make(optimizer=(optimizer := SGD([torch.zeros(1)])), **length)
    for step in range(1, 17):
        expected.append(optimizer.param_groups[0]["lr"])
        if interval != "epoch" or step % 4 == 0:
            scheduler.step()
    assert rates == expected


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (partial(lr_scheduler.OneCycleLR, total_steps=32), "needs.*max_lr"),
        (lr_scheduler.StepLR, "needs.*step_size"),
        (partial(lr_scheduler.CosineAnnealingLR, T_max=4), "scheduler_interval"),
        (partial(lr_scheduler.ReduceLROnPlateau, mode="max"), "follows the loss"),
        (partial(lr_scheduler.OneCycleLR, max_lr=0.1), "undoes backbone_lr"),
    ],
)
def test_what_a_scheduler_leaves_open_is_never_filled_in(make, message):
    module = ClassifierModule(mh.SoftmaxHead(5, 4), torch.nn.Linear(5, 5), backbone_lr=1e-5, scheduler=make)
    with pytest.raises(mh.InputError, match=message):
        trainer(max_epochs=1).fit(module, loader())


def test_ids_are_not_taken_for_weights():
    with pytest.raises(mh.InputError, match="float"):
        trainer(max_epochs=1).fit(ClassifierModule(mh.SoftmaxHead(5, 4)), loader(*blobs(), torch.arange(200) % 2))


@pytest.mark.parametrize("call", ["predict", "predict_proba"])
def test_predictions_of_two_loaders(call):
    head, (features, target) = mh.SoftmaxHead(5, 4), blobs()
    module = ClassifierModule(head, predict_proba=call == "predict_proba")
    for batches in trainer().predict(module, [loader(features, target), loader(features)]):
        near(torch.cat(batches), getattr(head, call)(features), 1e-6)


def test_the_rate_that_lr_find_suggests_is_used(tmp_path):
    module, fitter = ClassifierModule(mh.SoftmaxHead(5, 4)), trainer(max_epochs=30, default_root_dir=tmp_path)
    found = Tuner(fitter).lr_find(module, loader(), num_training=40).suggestion()
    fitter.fit(module, loader(), loader())
    assert fitter.optimizers[0].param_groups[0]["lr"] == found != 0.001
    assert len(module.history) == 30


CLI_CONFIG = """
model:
  head: {class_path: manyheads.OneVsOneHead, init_args: {in_features: 2, num_classes: 4}}
  optimizer: {class_path: torch.optim.Adam, init_args: {lr: 0.1}}
  scheduler: {class_path: torch.optim.lr_scheduler.StepLR, init_args: {step_size: 2}}
  scheduler_interval: epoch
  metrics:
    kappa: {class_path: torchmetrics.classification.MulticlassCohenKappa, init_args: {num_classes: 4}}
trainer: {max_epochs: 3, accelerator: cpu, enable_progress_bar: false}
"""


class ToyData(DataModule):
    def __init__(self):
        super().__init__(data.toy2d(), 16)


def test_lightning_cli(in_tmp, monkeypatch):
    pytest.importorskip("jsonargparse")
    from lightning.pytorch.cli import LightningCLI

    (in_tmp / "config.yaml").write_text(CLI_CONFIG, encoding="utf-8")
    monkeypatch.setattr(sys, "argv", ["train.py", "fit", "--config", "config.yaml"])
    cli = LightningCLI(ClassifierModule, ToyData, auto_configure_optimizers=False, seed_everything_default=0)
    assert cli.trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.01)
    assert cli.trainer.callback_metrics["val_kappa"] > 0.5
    opened = ClassifierModule.load_from_checkpoint(
        cli.trainer.checkpoint_callback.best_model_path, head=mh.OneVsOneHead(2, 4)
    )
    near(opened.head.weight, cli.model.head.weight, 0)


def test_a_callback_sees_this_epochs_figures_and_each_steps_outputs():
    module, (features, target), seen = ClassifierModule(mh.SoftmaxHead(5, 4), optimizer=SGD), blobs(), []

    def check_epoch(fitter, module):
        near(module.evaluations["val"].figures["loss"], module.head.loss(features, target), 1e-6)
        seen.append(fitter.current_epoch)

    def check_batch(fitter, module, outputs, batch, index):
        near(outputs["probabilities"], module.head.predict_proba(batch[0]), 1e-6)
        near(outputs["loss"], module.head.loss(*batch), 1e-6)
        assert torch.equal(outputs["target"], batch[1])

    callback = LambdaCallback(on_validation_epoch_end=check_epoch, on_validation_batch_end=check_batch)
    trainer(max_epochs=2, callbacks=[callback]).fit(module, loader(), loader())
    assert seen == [0, 1]


@pytest.mark.parametrize("method", mh.METHODS)
def test_one_name_means_one_loss(method):
    head = mh.METHODS[method](5, 4)
    module, rows = ClassifierModule(head, l2=0.1, lr=0.0, label_smoothing=0.1), blobs(multilabel=head.multilabel)
    trainer(max_epochs=1).fit(module, loader(*rows), loader(*rows))
    for name in ("train_loss", "val_loss"):
        near(module.history[0][name], head.loss(*rows, label_smoothing=0.1), 1e-5)


def test_ones_own_metrics_are_those_of_scikit_learn():
    def figures(head, metric, features, target):
        module = ClassifierModule(head, metrics={"own": metric})
        return trainer().test(module, loader(features, target), verbose=False)[0]["test_own"]

    head, (features, target) = mh.OneVsRestHead(5, 4, memory_budget=500), blobs()
    expected = reference.cohen_kappa_score(target[9:], head.predict(features[9:]))
    target[:9] = -100
    near(figures(head, classification.MulticlassCohenKappa(4), features, target), expected, 1e-6)

    head, (features, target) = mh.SoftmaxHead(5, 2), blobs(classes=2)
    expected = reference.roc_auc_score(target, head.predict_proba(features)[:, 1])
    near(figures(head, classification.BinaryAUROC(), features, target), expected, 1e-6)

    head, (features, target) = mh.MultiLabelHead(5, 4), blobs(multilabel=True)
    expected = reference.average_precision_score(target, head.predict_proba(features))
    near(figures(head, classification.MultilabelAveragePrecision(4), features, target.float()), expected, 1e-6)


def test_loggers_get_the_settings_each_steps_loss_and_the_confusion_matrix(tmp_path):
    pytest.importorskip("tensorboard")
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    loggers = [TensorBoardLogger(tmp_path / "board"), CSVLogger(tmp_path / "table")]
    module = ClassifierModule(mh.SoftmaxHead(2, 4), l2=0.25)
    trainer(max_epochs=2, logger=loggers, log_every_n_steps=1).fit(module, DataModule(data.toy2d(), 40))
    events = EventAccumulator(loggers[0].log_dir).Reload()
    assert (len(events.Scalars("train_loss_step")), len(events.Images("val_confusion_matrix"))) == (8, 2)
    assert "l2: 0.25" in next(tmp_path.glob("table/**/hparams.yaml")).read_text(encoding="utf-8")


class OwnModule(LightningModule):
    def __init__(self, head):
        super().__init__()
        self.head = head

    def training_step(self, batch, index):
        return self.head.loss(*batch)

    def configure_optimizers(self):
        return SGD(self.parameters())


@pytest.mark.parametrize("kind", [ClassifierModule, OwnModule])
def test_a_calibration_after_weight_averaging_is_saved(tmp_path, kind):
    module, rows = kind(mh.MultiLabelHead(5, 4)), blobs(multilabel=True)
    (fitter := trainer(max_epochs=3, callbacks=[EMAWeightAveraging(decay=0.5)])).fit(module, *[loader(*rows)] * 2)
    mh.tune_thresholds(module.head, *rows)
    fitter.save_checkpoint(tmp_path / "a.ckpt")
    opened = kind.load_from_checkpoint(tmp_path / "a.ckpt", head=mh.MultiLabelHead(5, 4))
    near(opened.head.thresholds, module.head.thresholds, 0)
    assert torch.equal(opened.head.predict(rows[0]), module.head.predict(rows[0]))


@pytest.mark.parametrize("method", mh.METHODS)
def test_a_training_step_never_waits_for_a_gpu(method):
    with PretendDevice("cuda") as gpu:
        head = mh.METHODS[method](5, 4, device="cuda")
        module = ClassifierModule(head, l2=0.1)
        batch = [part.cuda() for part in (*blobs(multilabel=head.multilabel), torch.rand(200))]
        gpu.waits = 0
        for parts in (batch, batch[:2]):
            module.training_step(parts, 0).backward()
        assert gpu.waits == 0


@pytest.mark.parametrize("make", [data.toy2d, data.toy2d_tags, data.tokens])
def test_a_built_in_data_set_goes_into_torchs_own_and_into_the_data_module(make):
    dataset = make()
    rows, served = TensorDataset(dataset.train.features, dataset.train.target), DataModule(dataset, 64)
    loaders = served.train_dataloader(), served.val_dataloader(), served.test_dataloader()
    counts = [sum(len(batch[1]) for batch in one) for one in loaders]
    assert all(counts)
    assert sum(counts) == len(rows) + len(dataset.val or ()) + len(dataset.test or ())


def test_a_wrapped_metric_is_binary_and_remembers_its_epochs():
    metrics = {"best": MinMaxMetric(classification.BinaryAUROC())}
    module, rows = ClassifierModule(mh.SoftmaxHead(5, 2), lr=0.02, metrics=metrics), blobs(classes=2, distance=0.3)
    trainer(max_epochs=4).fit(module, loader(*rows), loader(*rows))
    areas = [epoch["val_best_raw"] for epoch in module.history]
    assert (module.history[-1]["val_best_min"], module.history[-1]["val_best_max"]) == (min(areas), max(areas))
    assert min(areas) < max(areas)


def test_arrays_in_float64_with_no_validation_rows_and_a_plateau(tmp_path):
    pytest.importorskip("tensorboard")
    features, target = (part.numpy() for part in blobs())
    dataset = data.Dataset(np.array(list("abcd")), data.Split(features.astype("float64"), target))
    module = ClassifierModule(mh.SoftmaxHead(5, 4), torch.nn.Linear(5, 5), scheduler=lr_scheduler.ReduceLROnPlateau)
    fitter, served = trainer(max_epochs=2, logger=TensorBoardLogger(tmp_path)), DataModule(dataset, val_fraction=0)
    fitter.fit(module, served)
    assert fitter.lr_scheduler_configs[0].monitor == "train_loss"
    fitter.test(module, served, verbose=False)
    assert module.evaluations["test"].figures["rows"] == 40


def test_a_loader_shuffles_anew_with_no_trainer():
    batches = DataModule(data.toy2d(), 200).train_dataloader()
    first, second = (next(iter(batches))[1] for _ in range(2))
    assert not torch.equal(first, second)
    assert torch.equal(first.sort().values, second.sort().values)
