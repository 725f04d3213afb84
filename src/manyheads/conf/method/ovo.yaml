_target_: manyheads.heads.OneVsOneHead
decision: votes  # or coupling, for the most probable class
