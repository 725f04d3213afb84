_target_: manyheads.heads.AsymmetricHead
gamma_pos: 0.0
gamma_neg: 4.0
clip: 0.05
