"""Built-in data sets, file readers, feature encoding and splits."""
