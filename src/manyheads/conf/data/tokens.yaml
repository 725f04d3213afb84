_target_: manyheads.data.tokens
context: 3  # words
