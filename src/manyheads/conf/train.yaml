# Its keys come from manyheads/pipeline/settings.py, and `manyheads train --help` lists them.
defaults:
  - keys/train@_here_
  - _self_
  - trainer: default
  - fit: exact
  - method: softmax
  - backbone: none
  - data: toy2d

out: runs/${now:%Y-%m-%d_%H-%M-%S_%f}

hydra:
  run:
    dir: ${out}
  sweep:
    dir: ${out}
  job:
    name: train
  job_logging:
    root:
      handlers: [file]
    handlers:
      file:
        encoding: utf-8
  hydra_logging:
    root:
      level: WARNING
