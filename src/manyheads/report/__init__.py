"""A run, or a sweep, shown as text, as pictures and as one self-contained page."""
