_target_: manyheads.data.toy2d
train_per_class: 50
test_per_class: 1000
spread: 0.7  # the standard deviation of each class
