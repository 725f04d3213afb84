# Its keys come from manyheads/pipeline/settings.py, and `manyheads train data=file --help` lists them.
defaults:
  - /keys/file@_here_
