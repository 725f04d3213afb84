kind: sgd
batch_size: null  # 128, or less where rows are few
val_fraction: 0.1  # held out when there is no validation file
patience: null  # stop after this many epochs with no better validation log loss. The best epoch is kept either way
checkpoint_every: 1  # epochs
optimizer:
  _target_: torch.optim.Adam
  lr: ${backbone.lr}
scheduler:  # stepped after each batch; null for none
  _target_: manyheads.training.warm_cosine
