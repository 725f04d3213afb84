# Its keys come from manyheads/pipeline/settings.py, and `manyheads train fit=finetune --help` lists them.
defaults:
  - /keys/finetune@_here_
