"""Draw tokens from logits. Shaping the distribution is kept apart from drawing."""

from manyheads.sampling.draw import entropy_bits, sample, temperature_for
from manyheads.sampling.shape import token_probs

__all__ = ["entropy_bits", "sample", "temperature_for", "token_probs"]
