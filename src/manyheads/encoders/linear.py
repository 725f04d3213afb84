"""A network's linear layers by our own choice of kernel, which on some CPUs is far quicker than torch's."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from manyheads.products import onednn_linear


class QuickLinear(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.linear and not kwargs:
            return onednn_linear(*args)
        return function(*args, **kwargs or {})
