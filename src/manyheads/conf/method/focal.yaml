# @package _global_
defaults:
  - override /fit: sgd

method:
  _target_: manyheads.heads.FocalHead
  gamma: 2.0
