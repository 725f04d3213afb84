# Arguments of Lightning's Trainer, for fit=sgd. Add others as +trainer.NAME=VALUE.
max_epochs: null  # 12, or up to 100 where rows are few
devices: 1  # processes, each with a GPU or a share of the CPU
precision: 32-true
logger:  # null for none
  _target_: lightning.pytorch.loggers.CSVLogger
  name: logs
  version: ""
