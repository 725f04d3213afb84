"""A Hugging Face causal language model that computes its own loss without its logits.

Its own `forward` still runs, on a twin whose output layer notes the features and returns one made-up row of logits.
What becomes of that row shows what the family does to its logits, so no list of families is needed.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import cache, wraps
from itertools import product
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from manyheads.errors import InputError
from manyheads.heads import SoftmaxHead
from manyheads.heads.functional import linear_cross_entropy
from manyheads.heads.linear import first_parameter, linear_shape, why_not_plain
from manyheads.heads.sharding import is_sharded
from manyheads.losses.affine import soft_capped
from manyheads.losses.targets import IGNORE_INDEX
from manyheads.memory import checked_budget
from manyheads.twins import copy_structure, shallow_copy

LanguageModel = TypeVar("LanguageModel", bound=nn.Module)

# The names under which configs keep a factor or a divisor of the logits, and a cap.
_SCALES = ("logit_scale", "logits_scaling", "lm_head_multiplier", "output_multiplier")
_CAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
_LARGEST_PROBE, _ROUNDING = 2.0**14, 1e-5
_BUDGET, _FAMILY = "_bounded_loss_budget", "_bounded_loss_family"  # of a model that uses the loss, and of its class


def use_bounded_loss(model: LanguageModel, memory_budget: int | None = None) -> LanguageModel:
    """Change the model in place, so that whenever it is given `labels`, it returns its usual loss and no logits.

    Calls with no labels, the state dict and `save_pretrained` are as before. A family that does something to its
    logits or its loss beyond a scale and a soft-cap is refused.

    Args:
        model: A causal language model of transformers, with or without PEFT around it.
        memory_budget: The most bytes of logits that are held at once, as in `Head`.

    Example:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> from manyheads.huggingface import use_bounded_loss
        >>> model = use_bounded_loss(GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=1, n_head=2)))
        >>> tokens = torch.randint(50_257, (2, 16))
        >>> model(tokens, labels=tokens).loss.backward()
    """
    inner = _without_peft(model)
    budget = None if memory_budget is None else checked_budget(memory_budget)
    if not hasattr(type(inner), _FAMILY):
        _check_kind(inner)
        _try_out(inner, budget)
        inner.__class__ = _bounded_class(inner.__class__)
        if "_old_forward" in vars(inner):  # which accelerate's hooks call, in a model that has a device map
            inner._old_forward = type(inner).forward.__get__(inner)
    setattr(inner, _BUDGET, budget)
    return model


def use_own_loss(model: LanguageModel) -> LanguageModel:
    """Undo `use_bounded_loss`, in place, so that a call with `labels` returns the logits again.

    Example:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> from manyheads.huggingface import use_bounded_loss, use_own_loss
        >>> model = use_bounded_loss(GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=1, n_head=2)))
        >>> tokens = torch.randint(50_257, (2, 16))
        >>> use_own_loss(model)(tokens, labels=tokens).logits.shape
        torch.Size([2, 16, 50257])
    """
    vars(_without_peft(model)).pop(_BUDGET, None)
    return model


def _without_peft(model: Any) -> Any:
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


@cache
def _bounded_class(family: Any) -> type:
    """A subclass, and no hook: PEFT calls `forward` directly, and Trainer reads its signature and the class's name."""
    signature = inspect.signature(family.forward)

    @wraps(family.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(list(signature.parameters)[1:], args, strict=False)) | kwargs
        if given.get("labels") is None or not hasattr(self, _BUDGET):
            return family.forward(self, *args, **kwargs)
        return _BoundedCall(self, getattr(self, _BUDGET)).run(lambda twin: family.forward(twin, *args, **kwargs))

    def reduce(self: Any, protocol: int) -> Any:
        return _unpickled, (family,), self.__getstate__()

    names = {"__module__": family.__module__, "__qualname__": family.__qualname__}
    return type(family.__name__, (family,), {"forward": forward, "__reduce_ex__": reduce, _FAMILY: family, **names})


def _unpickled(family: Any) -> Any:
    return object.__new__(_bounded_class(family))


def _check_kind(model: Any) -> None:
    if hasattr(model, "_orig_mod"):
        raise InputError("this model is compiled already. Call use_bounded_loss first, and then torch.compile.")
    if not hasattr(model, "get_output_embeddings") or not linear_shape(model.get_output_embeddings()):
        raise _refusal(model, "has no linear output layer. It must be a causal language model of transformers")
    if model.config.is_encoder_decoder or "labels" not in inspect.signature(model.forward).parameters:
        raise _refusal(model, "is no causal language model that takes labels")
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
    # A twin, since so short an input makes some families change their own layers.
    call = _BoundedCall(copy_structure(model, drops_hook=lambda hook: True), budget)
    try:
        with torch.random.fork_rng(accelerators), torch.enable_grad():
            call.run(lambda twin: type(model).forward(twin, **inputs))
    except InputError:
        raise
    except Exception:  # each family has its own ways to say that it cannot run so
        return


class _BoundedCall:
    """One call of a model's `forward`, with stand-ins for its output layer and its loss function."""

    def __init__(self, model: Any, budget: int | None) -> None:
        self._model, self._layer, self._budget = model, model.get_output_embeddings(), budget
        self._classes, _ = linear_shape(self._layer) or (0, 0)
        self._features: list[Tensor] = []
        self._logits: Tensor | None = None  # as the loss function got them

    @torch.compiler.disable(recursive=False)
    def run(self, forward: Callable[[Any], Any]) -> Any:
        stand_in = shallow_copy(self._layer, drops_hook=lambda hook: True)
        stand_in.forward = self._note_features
        twin = _with_replaced(self._model, self._layer, stand_in)
        twin.loss_function = self._loss
        try:
            output = forward(twin)
        except (IndexError, RuntimeError, ValueError) as error:
            if self._features and self._logits is None and not isinstance(error, InputError):
                raise self._computes_its_own_loss() from error
            raise
        if self._logits is None:
            raise self._computes_its_own_loss()
        if output[0].requires_grad:
            (gradient,) = torch.autograd.grad(output[0].sum(), self._probe, allow_unused=True, retain_graph=True)
            if gradient is not None:
                raise _refusal(self._model, "adds a term of its logits to its loss")
        if isinstance(output, tuple):
            return (output[0], None, *output[2:])
        return type(output)(**{name: value for name, value in output.items() if name != "logits"})

    @torch.compiler.disable
    def _note_features(self, features: Tensor) -> Tensor:
        """The made-up logits have both signs, and every size up to one that any cap would flatten."""
        self._features.append(features)
        steps = torch.linspace(-1, 1, self._classes, device=features.device, dtype=torch.float32)
        self._probe = (_LARGEST_PROBE * steps**5).view(1, 1, -1).requires_grad_()
        return self._probe.clone()

    @torch.compiler.disable
    def _loss(self, logits: Tensor, labels: Tensor, vocab_size: int, **keywords: Any) -> Tensor:
        from transformers.loss.loss_utils import ForCausalLMLoss

        self._logits = logits
        if self._model.loss_function is not ForCausalLMLoss:
            raise _refusal(self._model, "has a loss function other than that of a causal language model")
        if len(self._features) != 1 or logits.shape != (1, 1, vocab_size) or vocab_size != self._classes:
            raise _refusal(self._model, "does not take its logits from one call of its whole output layer")
        (features,), ignore_index = self._features, keywords.get("ignore_index", IGNORE_INDEX)
        if (target := keywords.get("shift_labels")) is None:
            target = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
        shaping: Any = self._scale_and_cap(logits.detach()) | {"memory_budget": self._budget}
        options: Any = {"ignore_index": ignore_index, "denominator": keywords.get("num_items_in_batch")}
        if target.numel() == features.shape[:-1].numel():
            target = target.reshape(features.shape[:-1])
        if why_not_plain(layer := self._layer) is None:
            features = features.to(layer.weight.device)
            return linear_cross_entropy(features, layer.weight, target, layer.bias, **shaping, **options)
        head = SoftmaxHead.from_linear(layer, **shaping)
        return head.loss(features.to(first_parameter(layer).device), target, **options)

    def _scale_and_cap(self, logits: Tensor) -> dict[str, float | None]:
        """Of those that the config suggests, the pair that turns the made-up logits into these."""
        scales = [number for value in self._configured(_SCALES) for number in (value, 1 / value)]
        for scale, cap in product([None, *scales], [*self._configured(_CAPS), None]):
            expected = soft_capped(self._probe.detach() * (scale or 1), cap)
            if torch.allclose(logits.to(expected), expected, rtol=_ROUNDING, atol=_ROUNDING):
                return {"logit_scale": scale, "softcap": cap}
        raise _refusal(self._model, "changes its logits by more than a scale and a soft-cap")

    def _configured(self, names: tuple[str, ...]) -> Iterator[float]:
        values = (getattr(self._model.config.get_text_config(), name, None) for name in names)
        return (value for value in values if isinstance(value, int | float) and value > 0)

    def _computes_its_own_loss(self) -> InputError:
        return _refusal(self._model, "does not hand its logits, whole, to transformers' loss function")


def _with_replaced(module: Any, old: nn.Module, new: nn.Module) -> Any:
    """A twin of the module and of each part on the way to `old`."""
    if module is old:
        return new
    if not any(part is old for part in module.modules()):
        return module
    twin = shallow_copy(module)
    twin._modules.update({name: _with_replaced(child, old, new) for name, child in module.named_children()})
    return twin


def _refusal(model: Any, fault: str) -> InputError:
    return InputError(
        f"{type(model).__name__} {fault}. So use_bounded_loss cannot reproduce its loss; "
        "leave the model as it is, or call mh.linear_cross_entropy on its hidden states."
    )
