"""Heads and the bounded loss inside the models of Hugging Face's transformers."""

from manyheads.huggingface.bounded_loss import use_bounded_loss, use_own_loss
from manyheads.huggingface.classifier import as_backbone, load_pretrained, use_head
from manyheads.huggingface.saving import head_of, watch_for_peft

watch_for_peft()

__all__ = ["as_backbone", "head_of", "load_pretrained", "use_bounded_loss", "use_head", "use_own_loss"]
