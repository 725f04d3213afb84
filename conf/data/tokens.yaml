defaults:
  - override /backbone: embedding

_target_: manyheads.data.tokens.tokens
context: 3  # words
