_target_: manyheads.heads.MultiLabelHead
