network:
  _target_: manyheads.backbones.CNN
  channels: [16, 48]
  hidden: 128
  dropout: 0.25
lr: null  # 0.002
