# @package _global_
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      method: softmax, ovr, ovo
      module.optimizer.lr: 0.001, 0.003
