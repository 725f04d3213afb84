"""Heads and the bounded loss inside the models of Hugging Face's transformers."""

from manyheads.huggingface.bounded_loss import use_bounded_loss, use_own_loss

__all__ = ["use_bounded_loss", "use_own_loss"]
