"""The exact fit: an objective, a preconditioner and a minimiser, and above them the path of penalties."""
