# @package _global_
defaults:
  - override /backbone: embedding

data:
  _target_: manyheads.data.tokens.tokens
  context: 3  # words
