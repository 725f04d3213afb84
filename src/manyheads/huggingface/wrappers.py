"""The model of transformers inside whatever has been put around it."""

from typing import Any


def without_peft(model: Any) -> Any:
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model
