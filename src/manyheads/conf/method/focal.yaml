_target_: manyheads.heads.FocalHead
gamma: 2.0
