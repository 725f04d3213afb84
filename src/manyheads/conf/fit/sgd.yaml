# Its keys come from manyheads/pipeline/settings.py, and `manyheads train fit=sgd --help` lists them.
defaults:
  - /keys/sgd@_here_
