defaults:
  - data: mnist  # these two groups are manyheads' own
  - method: softmax
  - _self_

seed: 0
batch_size: 128

backbone:
  _target_: manyheads.backbones.MLP
  hidden: [256]

module:
  _target_: manyheads.training.ClassifierModule
  optimizer:
    _target_: torch.optim.AdamW
    _partial_: true
    lr: 0.002
  scheduler:
    _target_: torch.optim.lr_scheduler.StepLR
    _partial_: true
    step_size: 2
    gamma: 0.3
  scheduler_interval: epoch

metric:
  _target_: torchmetrics.classification.MulticlassCohenKappa

trainer:
  _target_: lightning.pytorch.Trainer
  max_epochs: 5
  default_root_dir: ${hydra:runtime.output_dir}

hydra:
  searchpath:
    - pkg://manyheads.conf
