model: null  # a run's model folder
output: null  # ends in .onnx
