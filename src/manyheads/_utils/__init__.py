"""Tools that know nothing of heads: matrices, devices, ranks, modules and files."""
