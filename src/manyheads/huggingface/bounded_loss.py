"""A Hugging Face language model that computes its own loss without its logits.

Its own `forward` still runs, on a copy whose output layer notes the features and returns a few made-up rows of logits.
What has become of those when they reach a cross-entropy shows what the family does, so no list of families is needed.
"""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import reduce
from itertools import product
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from manyheads._utils.matrix import checked_budget
from manyheads._utils.modules import copy_structure, extend, is_extended, override_forward, shallow_copy, with_replaced
from manyheads._utils.products import soft_capped
from manyheads.errors import InputError
from manyheads.heads import SoftmaxHead
from manyheads.heads.functional import linear_cross_entropy
from manyheads.heads.linear import first_parameter, linear_shape, why_not_plain
from manyheads.heads.sharding import is_sharded
from manyheads.huggingface.saving import without_peft

LanguageModel = TypeVar("LanguageModel", bound=nn.Module)

# The names under which configs keep a factor or a divisor of the logits, and a cap.
_SCALES = ("logit_scale", "logits_scaling", "lm_head_multiplier", "output_multiplier")
_CAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
_LARGEST_PROBE, _ROUNDING = 2.0**14, 1e-5
_PROBE_SHAPE = (2, 3)  # in which a shift or a transposition of the rows shows
_BUDGET = "_bounded_loss_budget"  # an attribute of a model that uses the loss


def use_bounded_loss(model: LanguageModel, memory_budget: int | None = None) -> LanguageModel:
    """Change the model in place, so that whenever it is given `labels`, it returns its usual loss and no logits.

    Calls with no labels, the state dict and `save_pretrained` are as before. A family that does something to its
    logits or its loss beyond a bias, a scale and a soft-cap is refused.

    Args:
        model: A causal, masked or encoder-decoder language model of transformers, with or without PEFT around it.
        memory_budget: The most bytes of logits that are held at once, as in `Head`.

    Examples:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> from manyheads.huggingface import use_bounded_loss
        >>> model = use_bounded_loss(GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=1, n_head=2)))
        >>> tokens = torch.randint(50_257, (2, 16))
        >>> model(tokens, labels=tokens).loss.backward()
    """
    inner = without_peft(model)
    budget = None if memory_budget is None else checked_budget(memory_budget)
    if not is_extended(inner, _bounded_members):
        _check_kind(inner)
        _try_out(inner, budget)
        extend(inner, _bounded_members)
    setattr(inner, _BUDGET, budget)
    return model


def use_own_loss(model: LanguageModel) -> LanguageModel:
    """Undo `use_bounded_loss` on the `model`, in place, so that a call with `labels` returns the logits again.

    Examples:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> from manyheads.huggingface import use_bounded_loss, use_own_loss
        >>> model = use_bounded_loss(GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=1, n_head=2)))
        >>> tokens = torch.randint(50_257, (2, 16))
        >>> use_own_loss(model)(tokens, labels=tokens).logits.shape
        torch.Size([2, 16, 50257])
    """
    vars(without_peft(model)).pop(_BUDGET, None)
    return model


def _bounded_members(family: Any) -> dict[str, Any]:
    def forward(self: Any, given: dict[str, Any]) -> Any:
        if given.get("labels") is None or not hasattr(self, _BUDGET):
            return family.forward(self, **given)
        return _BoundedCall(self, getattr(self, _BUDGET)).run(lambda copy: family.forward(copy, **given))

    return {"forward": override_forward(family, forward)}


def _check_kind(model: Any) -> None:
    if hasattr(model, "_orig_mod"):
        raise InputError("this model is compiled already. Call use_bounded_loss first, and then torch.compile.")
    if not hasattr(model, "get_output_embeddings") or not linear_shape(model.get_output_embeddings()):
        raise _refusal(model, "has no linear output layer. It must be a language model of transformers")
    if "labels" not in inspect.signature(model.forward).parameters:
        raise _refusal(model, "takes no labels")
    if "forward" in vars(model) and "_old_forward" not in vars(model):
        raise _refusal(model, "has had its forward replaced. Call use_bounded_loss before Trainer or any other patch")


def _try_out(model: Any, budget: int | None) -> None:
    """Refuse now what its first call would. One that cannot run yet, as on the meta device, is left to that call."""
    if any(one.is_meta or is_sharded(one) for one in model.parameters()):
        return
    device = model.get_input_embeddings().weight.device
    tokens = torch.ones(1, 2, dtype=torch.long, device=device)
    accelerators = [] if device.type == "cpu" else [device]
    inputs: dict[str, Any] = {"input_ids": tokens, "labels": tokens}
    if "use_cache" in inspect.signature(type(model).forward).parameters:
        inputs["use_cache"] = False
    # A copy, since so short an input makes some families change their own layers.
    call = _BoundedCall(copy_structure(model, drops_hook=lambda hook: True), budget)
    try:
        with torch.random.fork_rng(accelerators), torch.enable_grad():
            call.run(lambda copy: type(model).forward(copy, **inputs))
    except InputError:
        raise
    except Exception:  # each family has its own ways to say that it cannot run so
        return


class _BoundedCall(TorchFunctionMode):
    """One call of a model's `forward`, with stand-ins for its output layer and, from there on, its cross-entropy."""

    def __init__(self, model: Any, budget: int | None) -> None:
        super().__init__()
        self._model, self._layer, self._budget = model, model.get_output_embeddings(), budget
        self._classes, _ = linear_shape(self._layer) or (0, 0)
        self._features: Tensor | None = None
        self._loss: Tensor | None = None
        self._watching = ExitStack()

    @torch.compiler.disable(recursive=False)
    def run(self, forward: Callable[[Any], Any]) -> Any:
        stand_in = shallow_copy(self._layer, drops_hook=lambda hook: True)
        stand_in.forward = self._note_features
        try:
            with self._watching:
                output = forward(with_replaced(self._model, self._layer, stand_in))
        except (IndexError, RuntimeError, ValueError) as error:
            if self._features is not None and self._loss is None and not isinstance(error, InputError):
                raise self._computes_its_own_loss() from error
            raise
        if self._loss is None:
            raise self._computes_its_own_loss()
        if any(leaf is self._probe for leaf in _leaves(output[0], beyond=self._loss)):
            raise _refusal(self._model, "adds a term of its logits to its loss")
        if isinstance(output, tuple):
            return tuple(None if self._is_made_up(value) else value for value in output)
        return type(output)(**{name: value for name, value in output.items() if not self._is_made_up(value)})

    @torch.compiler.disable
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is functional.cross_entropy and self._is_made_up(args[0]):
            self._loss = self._cross_entropy(*args, **kwargs or {})
            return self._loss
        return function(*args, **kwargs or {})

    @torch.compiler.disable
    def _note_features(self, features: Tensor) -> Tensor:
        """The first made-up row is 0, and so shows any bias. The others have both signs, and every size up to one that
        any cap would flatten."""
        if self._features is not None:
            raise _refusal(self._model, "calls its output layer more than once")
        self._features, rows = features, math.prod(_PROBE_SHAPE)
        steps = torch.linspace(-1, 1, self._classes, device=features.device, dtype=torch.float32)
        sizes = torch.linspace(0, _LARGEST_PROBE, rows, device=features.device, dtype=torch.float32)
        self._probe = sizes.outer(steps**5).requires_grad_()
        self._watching.enter_context(self)
        return self._probe.clone().view(*(_PROBE_SHAPE if features.ndim == 3 else [rows]), -1)

    def _is_made_up(self, value: Any) -> bool:
        return (
            isinstance(value, Tensor) and value.shape[-1:] == (self._classes,) and value.numel() == self._probe.numel()
        )

    def _cross_entropy(self, logits: Tensor, target: Tensor, weight: Any = None, **options: Any) -> Tensor:
        """What torch's would give for the real logits. It passes its options by name."""
        features: Any = self._features
        if weight is not None or logits.ndim != 2 or target.shape != (features.shape[:-1].numel(),):
            raise self._computes_its_own_loss()
        bias, shaping = self._bias_and_shaping(logits)
        features, target = features.to(first_parameter(self._layer).device), target.view(features.shape[:-1])
        options = {name: options[name] for name in ("reduction", "ignore_index", "label_smoothing")}
        if why_not_plain(layer := self._layer) is None:
            biases = [one.to(layer.weight) for one in (layer.bias, bias) if one is not None]
            bias = reduce(torch.add, biases) if biases else None
            loss = linear_cross_entropy(features, layer.weight, target, bias, **shaping, **options)
        elif bias is not None and bias.requires_grad:
            raise _refusal(self._model, "adds a trainable bias to the logits of an adapted layer")
        else:
            head = SoftmaxHead.from_linear(layer, **shaping)
            if bias is not None:
                head.register_forward_hook(lambda head, inputs, scores: scores + bias)
            loss = head.loss(features, target, **options)
        return loss.flatten() if loss.ndim else loss

    def _bias_and_shaping(self, logits: Tensor) -> tuple[Tensor | None, dict[str, Any]]:
        """What turns the made-up logits into these: a bias, or a scale and a cap that the config suggests."""
        probe, budget = self._probe.detach(), {"memory_budget": self._budget}

        def is_explained_by(expected: Tensor) -> bool:
            return torch.allclose(logits.detach().to(expected), expected, rtol=_ROUNDING, atol=_ROUNDING)

        learnt = [leaf for leaf in _leaves(logits) if leaf is not self._probe]
        if learnt or logits[0].any():
            bias = learnt[0].flatten() if learnt else logits[0].detach()
            if len(learnt) <= 1 and bias.shape == (self._classes,) and is_explained_by(probe + bias.detach().to(probe)):
                return bias, budget
        else:
            scales = [number for value in self._configured(_SCALES) for number in (value, 1 / value)]
            for scale, cap in product([None, *scales], [*self._configured(_CAPS), None]):
                if is_explained_by(soft_capped(probe * (scale or 1), cap)):
                    return None, budget | {"logit_scale": scale, "softcap": cap}
        raise _refusal(self._model, "changes its logits by more than a scale and a soft-cap, or a bias")

    def _configured(self, names: tuple[str, ...]) -> Iterator[float]:
        values = (getattr(self._model.config.get_text_config(), name, None) for name in names)
        return (value for value in values if isinstance(value, int | float) and value > 0)

    def _computes_its_own_loss(self) -> InputError:
        return _refusal(self._model, "does not hand its logits, whole and in order, to a plain cross-entropy")


def _leaves(result: Tensor, beyond: Tensor | None = None) -> Iterator[Tensor]:
    """The tensors that would get a gradient from `result`, other than through `beyond`."""
    seen, waiting = {None, None if beyond is None else beyond.grad_fn}, [result.grad_fn]
    while waiting:
        node: Any = waiting.pop()
        if node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            yield from [node.variable] if hasattr(node, "variable") else []


def _refusal(model: Any, fault: str) -> InputError:
    return InputError(
        f"{type(model).__name__} {fault}. So use_bounded_loss cannot reproduce its loss; leave the model as it is."
    )
