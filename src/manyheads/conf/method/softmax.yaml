_target_: manyheads.heads.SoftmaxHead
