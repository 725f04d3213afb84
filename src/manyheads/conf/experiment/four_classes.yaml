# @package _global_
# The classic recipe: zero weights, then 3,000 full-batch steps of 0.5.
l2: 0.001
fit:
  batch_size: 1000000
  val_fraction: 0
  checkpoint_every: 500
  optimizer:
    _target_: torch.optim.SGD
    lr: 0.5
  scheduler: null
trainer:
  max_epochs: 3000
  logger: null
