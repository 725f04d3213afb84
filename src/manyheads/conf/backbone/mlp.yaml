network:
  _target_: manyheads.backbones.MLP
  hidden: [512, 256]
  dropout: 0.1
lr: null  # 0.002
