kind: exact
tol: 1.0e-4  # the relative gap to the optimal objective
max_iterations: 1000
memory_mb: null  # working memory beside the features; 1024 on a CPU and 8192 on a GPU
