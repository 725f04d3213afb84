model: null  # a run's model folder
input: null  # a file of the kind that the model was trained on
output: null  # ends in .csv or .parquet
id: null  # a column to carry through
top_k: null  # write the k most probable classes in place of all probabilities; 5 above 1,000 classes
threshold: null  # for a multi-label model: one cut for all labels, in place of the saved ones
encoding: null  # of a CSV file, such as cp1252; found by default
decimal: null  # a point or a comma, where the file leaves it open
dates: null  # day-first or month-first, where the file leaves it open
device: auto  # or cpu, or cuda
