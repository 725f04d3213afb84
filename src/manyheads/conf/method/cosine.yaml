_target_: manyheads.heads.CosineHead
scale: 64.0
margin: 0.5  # radians
