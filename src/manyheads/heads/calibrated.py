"""How a head's `nn.Linear` carries what is fitted after its weights: as attributes, and in its state dict."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

from torch import Tensor

from manyheads.heads import format1
from manyheads.heads.fitted import SAVED, STEPS, FittedState
from manyheads.heads.linear import HeadLinear
from manyheads.heads.predictor import Predictor


class CalibratedLinear(HeadLinear):
    predictor_class: ClassVar[type[Predictor]]

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._fitted: dict[str, Tensor] = {}
        self.register_state_dict_post_hook(_save_fitted)
        self.register_load_state_dict_post_hook(_adopt_fitted)

    @property
    def temperature(self) -> Tensor:
        """What divides the scores before they become probabilities: 1 until `calibrate` or you set it.

        Example:
            >>> head = mh.SoftmaxHead(16, 5)
            >>> head.temperature = 1.5
            >>> head.temperature
            tensor(1.5000)
        """
        return fitted_state(self).editable("temperature")

    @property
    def priors(self) -> Tensor:
        """(K,): the class frequencies that `fit` saw. NaN if the weights came about in another way.

        Example:
            >>> head = mh.SoftmaxHead(16, 2)
            >>> result = mh.fit(head, torch.randn(4, 16), torch.tensor([0, 1, 1, 1]), l2=0.1)
            >>> head.priors
            tensor([0.2500, 0.7500])
        """
        return fitted_state(self).priors()

    def forget_fitted(self) -> None:
        """Drop the temperature, priors, thresholds and conformal cut-off, as is due after more training.

        Example:
            >>> head = mh.SoftmaxHead(16, 5)
            >>> head.temperature = 2.0
            >>> head.forget_fitted()
            >>> head.temperature
            tensor(1.)
        """
        fitted_state(self).forget()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.forget_fitted()

    def __getattr__(self, name: str) -> Any:
        """Every key of a state dict must be an attribute, for `torch.distributed.checkpoint`."""
        if name in SAVED and name in self._fitted:
            return self._fitted[name]
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in STEPS:
            fitted_state(self).assign(name, value)
        else:
            super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        fitted_state(self).follow_weights()
        return self

    def _fitted_state(self) -> FittedState:
        return FittedState(self, self.predictor_class.inapplicable)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        fitted, is_loaded = fitted_state(self), any(key.startswith(prefix) for key in state_dict)
        names = [name for name in (*SAVED, format1.WITNESS) if fitted.applies(name) and prefix + name in state_dict]
        saved = {name: state_dict.pop(prefix + name) for name in names}
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, unexpected, errors)
        if format1.WITNESS in saved:
            saved = format1.migrated(saved, self.weight, self.bias)
        if is_loaded:
            fitted.load(saved or metadata.get("fitted", {}), errors)


def fitted_state(head: CalibratedLinear) -> FittedState:
    """By way of a method, so that a wrapper which forwards attributes, as `torch.compile` makes, gives the head's."""
    return head._fitted_state()


def _save_fitted(head: Any, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any]) -> None:
    fitted_state(head).save(state_dict, prefix, metadata)


def _adopt_fitted(head: Any, incompatible_keys: Any) -> None:
    fitted_state(head).adopt()
