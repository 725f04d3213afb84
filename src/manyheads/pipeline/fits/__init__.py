"""The three choices of `fit=`, and what they share."""
