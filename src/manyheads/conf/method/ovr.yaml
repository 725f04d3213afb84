_target_: manyheads.heads.OneVsRestHead
