_target_: manyheads.data.toy2d_tags
train_rows: 400
test_rows: 4000
spread: 0.3  # the blur of each tag's edge
