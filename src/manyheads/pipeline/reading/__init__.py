"""From a user's files and tables to rows with their labels, weights, groups and times."""
