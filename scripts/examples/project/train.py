"""A project of your own, with manyheads as its parts.

python scripts/examples/project/train.py method=ovo
python scripts/examples/project/train.py +sweep=heads
"""

import hydra
from hydra.utils import instantiate
from lightning.pytorch import seed_everything

from manyheads.training import DataModule


@hydra.main(config_path="conf", config_name="train", version_base="1.3")
def main(config):
    seed_everything(config.seed)
    dataset = instantiate(config.data)
    data, classes = DataModule(dataset, config.batch_size, seed=config.seed), len(dataset.classes)
    backbone = instantiate(config.backbone, dataset.train.features.shape[1])
    head = instantiate(config.method, backbone.out_features, classes)
    module = instantiate(config.module, head, backbone, metrics={"kappa": instantiate(config.metric, classes)})

    trainer = instantiate(config.trainer)
    trainer.fit(module, data)
    validation_kappa = float(trainer.callback_metrics["val_kappa"])
    (test,) = trainer.test(module, data, verbose=False)
    print(f"{type(head).__name__}: validation kappa {validation_kappa:.4f}, test kappa {test['test_kappa']:.4f}")
    return validation_kappa  # for a sweeper to choose by


if __name__ == "__main__":
    main()
