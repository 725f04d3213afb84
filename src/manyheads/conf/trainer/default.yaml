# Its keys come from manyheads/pipeline/settings.py, and `manyheads train --help` lists them.
defaults:
  - /keys/trainer@_here_
