network: null
lr: 0.02  # under fit=sgd
