defaults:
  - _self_
  - trainer: default
  - method: softmax
  - fit: exact
  - backbone: none
  - data: toy2d

l2: auto  # or a number. auto is chosen by validation under fit=exact, and is 1e-5 under fit=sgd
class_weight: null  # or balanced, which weighs all classes alike
label_smoothing: 0.0
calibrate: true  # fit a temperature on the validation scores
tune_thresholds: true  # for method=multilabel: give each label its best F1 cut
coverage: null  # such as 0.9, for prediction sets. Rows are set aside for them
coverage_per_class: false
seed: 0
device: auto  # or cpu, or cuda
out: runs/${now:%Y-%m-%d_%H-%M-%S_%f}
resume: false  # go on with the interrupted fit=sgd run in `out`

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
