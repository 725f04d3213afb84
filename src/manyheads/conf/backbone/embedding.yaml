network:
  _target_: manyheads.backbones.Embedding
  width: 32
  hidden: 128
  dropout: 0.2
lr: null  # 0.003
