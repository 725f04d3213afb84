"""How a head carries what is fitted after its weights, and the one rule: it is applied to those weights alone.

The values that are set lie in the dict `_fitted`, beside a fingerprint of the weights. `_calibration` is the only way
to them for a prediction, and it refuses once the fingerprint no longer matches. They are no buffers, because they come
and go, and DDP and weight averaging pair the buffers of two modules by position.

A class from `add_classes` starts out behind the old ones, by a gap that training soon closes. Until the weights change
it is also pinned, as a class is that the exact fit had no rows for, so the old probabilities stay as they are.
"""

import warnings
from collections.abc import Callable
from numbers import Integral
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from manyheads._utils.devices import can_inspect, can_read, is_eager, require, version_of
from manyheads._utils.matrix import as_tensor, at_least_float32, is_plain
from manyheads.errors import InputError
from manyheads.heads.fingerprint import fingerprint, forget_findings, matches, recalled
from manyheads.heads.fitted import (
    ADDED_PRIOR,
    FORMAT1_WITNESS,
    PINNED_SCORE,
    SAVED,
    STEPS,
    Calibration,
    applies,
    check_applies,
    is_unfittable,
    migrated_from_format1,
    steps_between,
)
from manyheads.heads.linear import HeadLinear, first_parameter
from manyheads.heads.sharding import gathered, is_sharded

_SET_BY_HAND = ("temperature", "thresholds", "class_thresholds")
_UNCALIBRATED = Calibration()
_STALE = (
    "this head's weights have changed since its temperature, priors, thresholds or conformal cut-off were set. "
    "Call head.forget_fitted() to drop them, and set again those that you need."
)
_GAP = 10.0  # in logits
# What the new classes get of each fitted value, where that is not its default. A cut-off of 0 keeps one out of any set.
_PADDING = {"priors": ADDED_PRIOR, "cutoffs": 0.0, "cutoff_basis": 0.0}


class CalibratedLinear(HeadLinear):
    """Its dicts are replaced and never changed, since replicas and shallow copies of the head share them."""

    multilabel: ClassVar[bool]
    num_classes: Any
    # The defaults that were handed out for values that are not set. `head.thresholds[0] = 0.8` edits one of them.
    _lent: dict[str, Tensor]
    _lent_for: Tensor | None = None  # the fingerprint of the weights that such an edit is meant for

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.register_state_dict_post_hook(_save_fitted)
        self.register_load_state_dict_post_hook(_adopt_loaded)

    @property
    def temperature(self) -> Tensor:
        """What divides the scores before they become probabilities: 1 until `calibrate` or you set it.

        Examples:
            >>> head = mh.SoftmaxHead(16, 5)
            >>> head.temperature = 1.5
            >>> head.temperature
            tensor(1.5000)
        """
        return self._editable("temperature")

    @property
    def priors(self) -> Tensor:
        """(K,): the class frequencies that `fit` saw. NaN if the weights came about in another way.

        Examples:
            >>> head = mh.SoftmaxHead(16, 2)
            >>> result = mh.fit(head, torch.randn(4, 16), torch.tensor([0, 1, 1, 1]), l2=0.1)
            >>> head.priors
            tensor([0.2500, 0.7500])
        """
        is_known = "priors" in self._fitted and recalled(self, "is_current", self._is_current)
        return self._value("priors") if is_known else self._default("priors")

    def record_fitted(self, **values: Any) -> None:
        """Keep the results of one step for the present weights, and drop those of the later steps.

        Args:
            values: By the names under which they are saved, such as `temperature` or `priors`.

        Examples:
            >>> head = mh.SoftmaxHead(16, 2)
            >>> head.record_fitted(priors=[0.9, 0.1])
            >>> head.priors
            tensor([0.9000, 0.1000])
        """
        later = steps_between(self._set(values))[1:]
        self._keep({name: value for name, value in self._fitted.items() if name not in later})
        if "cutoffs" in values:
            self._keep(self._fitted | self._copies({"cutoff_basis": self._cutoff_basis()}))

    def forget_fitted(self) -> None:
        """Drop the temperature, priors, thresholds and conformal cut-off, as is due after more training.

        Examples:
            >>> head = mh.SoftmaxHead(16, 5)
            >>> head.temperature = 2.0
            >>> head.forget_fitted()
            >>> head.temperature
            tensor(1.)
        """
        vars(self).update(_fitted={}, _lent={}, _lent_for=None)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.forget_fitted()

    def class_prototypes(self) -> Tensor:
        """(K, D): the weights that speak for each class, with no gradient.

        Examples:
            >>> mh.OneVsOneHead(16, 5).class_prototypes().shape
            torch.Size([5, 16])
        """
        return self._by_class(self.weight.detach())

    def _by_class(self, table: Tensor) -> Tensor:
        """A row for each class, from a row for each score."""
        return table

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in STEPS:
            return super().__setattr__(name, value)
        check_applies(self, name)
        if name not in _SET_BY_HAND or isinstance(value, torch.nn.Parameter):
            raise InputError(
                f"head.{name} is part of the calibration, and cannot be set to this. Use mh.set_priors or "
                "mh.conformalize, give a temperature as a number, or give an attribute of your own another name."
            )
        self._set({name: value})

    # Reading.

    def _calibration(self, before: str | None = None) -> Calibration:
        """What predictions apply, or only the steps `before` the one named. Refuses values that are stale."""
        if is_eager():
            self._adopt_edits()
            if self._fitted and before is None:
                return recalled(self, "calibration", self._checked_calibration)
        return self._checked_calibration(before) if self._fitted or self._lent else _UNCALIBRATED

    def _checked_calibration(self, before: str | None = None) -> Calibration:
        values: dict[str, Any] = {}
        if not is_eager():  # where an edit cannot be told from a default
            values = {name: one for name, one in self._lent.items() if one.shape == self._default(name).shape}
        if applied := self._applied(before):
            self._check(applied)
        if "cutoffs" in applied:
            hold = (self._cutoff_basis() == self._value("cutoff_basis")).all()
            values["cutoffs_hold"] = bool(hold) if can_inspect(hold) else hold
        if "pins" in self._fitted and self._fitted["pins"].shape == (self.num_classes,):
            values["pins"] = self._value("pins") * (True if applied else self._pins_hold())
        return Calibration(**values | applied)

    def _pins_hold(self) -> Tensor:
        """They lapse in silence, so that training can go on to teach those classes."""
        return ~self.class_prototypes().any(1) if _cannot_hash() else self._is_current()

    def _check(self, values: dict[str, Tensor]) -> None:
        if _cannot_hash():
            message = "ONNX and TorchScript cannot check that a calibration belongs to its weights; predict once first."
            warnings.warn(message, stacklevel=2)
            return
        self._adopt_loaded()
        require(self._is_current(), _STALE)
        for name, value in values.items():  # which may have been edited in place
            require(STEPS[name].is_valid(value), f"head.{name} is out of range; {STEPS[name].remedy}.")

    def _is_current(self) -> Tensor:
        if "fingerprint" not in self._fitted:
            return torch.zeros((), dtype=torch.bool, device=first_parameter(self).device)
        return matches(self, self._value("fingerprint"))

    def _applied(self, before: str | None = None) -> dict[str, Tensor]:
        return {name: self._value(name) for name in steps_between("temperature", before) if name in self._fitted}

    def _editable(self, name: str) -> Tensor:
        if can_inspect(weight := first_parameter(self)):
            self._adopt_edits()
        if name in self._fitted or not can_inspect(weight):
            return self._placed(name, self._lent[name]) if name in self._lent else self._value(name)
        # A hash is too dear for a look at the temperature, and that of sharded weights takes all ranks.
        if STEPS[name].per_class and not is_sharded(weight):
            self._lent_for = recalled(self, "fingerprint", lambda: fingerprint(self))
        if name not in self._lent or self._lent[name].shape != self._default(name).shape:
            with torch.inference_mode(False):
                self._lent = self._lent | {name: self._default(name)}
        return self._lent[name]

    def _value(self, name: str) -> Tensor:
        return self._placed(name, self._fitted[name]) if name in self._fitted else self._default(name)

    def _default(self, name: str) -> Tensor:
        like, step = first_parameter(self), STEPS[name]
        shape = (self.num_classes,) if step.per_class else ()
        return torch.full(shape, step.default, dtype=at_least_float32(like.dtype), device=like.device)

    def _placed(self, name: str, value: Tensor, copy: bool = False) -> Tensor:
        """On the device of the weights, and in their type, but float32 at least."""
        like = first_parameter(self)
        dtype = torch.uint8 if name == "fingerprint" else at_least_float32(like.dtype)
        return value.to(dtype, copy=copy).to(value.device if like.is_meta else like.device)

    def _cutoff_basis(self) -> Tensor:
        return torch.cat([self._value("temperature")[None], self._value("prior_shift")])

    # Writing.

    def _set(self, values: dict[str, Any]) -> str:
        """The other values stay, unless they are stale. Returns the name of the last step among these."""
        checked = self._copies({name: self._checked_value(name, value) for name, value in values.items()})
        last = max(values, key=list(STEPS).index)
        self._adopt_edits()
        if self._is_current():
            kept = self._fitted
        else:
            if kept := self._applied(before=last):
                self._check(kept)  # nothing is built on a stale step
            kept = kept | self._copies({"fingerprint": fingerprint(self)})
        self._keep(kept | checked)
        if "priors" in values:
            self._find_pins()
        return last

    def _checked_value(self, name: str, value: Any) -> Tensor:
        values, default, step = as_tensor(value, name).detach(), self._default(name), STEPS[name]
        if default.is_meta:
            raise InputError(f"a head on the meta device has no weights for {name} to belong to; load them first.")
        if values.numel() != 1 and values.shape != default.shape:
            raise InputError(f"{name} has shape {tuple(default.shape)}; got values of shape {tuple(values.shape)}.")
        values = default.copy_((values.reshape(()) if values.numel() == 1 else values).to(default.dtype))
        if not (valid := step.is_valid(values)).all():
            raise InputError(f"{name} holds {float(values[~valid][0]):g}; {step.remedy}.")
        return values

    def _keep(self, values: dict[str, Tensor]) -> None:
        """These in place of the present values. One that changes nothing counts as not set."""
        steps = [name for name in values.keys() & STEPS.keys() if can_inspect(values[name])]
        defaults = [name for name in steps if STEPS[name].is_default(values[name])]
        self._fitted = {name: one for name, one in values.items() if name not in defaults}
        self._lent = {name: one for name, one in self._lent.items() if name not in self._fitted}

    def _copies(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        with torch.inference_mode(False):  # so that they can be edited afterwards
            return {name: self._placed(name, value.detach(), copy=True) for name, value in values.items()}

    def _find_pins(self) -> None:
        """The exact fit leaves a class that it cannot fit with no weights, and a bias that training can still move."""
        priors, others = self._value("priors"), {name: one for name, one in self._fitted.items() if name != "pins"}
        is_pinned = is_unfittable(priors, self.multilabel)
        if is_pinned.any():
            is_pinned &= ~gathered(self.class_prototypes()).any(1) | priors.signbit()
        pins = {"pins": PINNED_SCORE * (2 * priors - 1).where(is_pinned, 0)} if is_pinned.any() else {}
        self._fitted = others | self._copies(pins)

    def _adopt_edits(self) -> None:
        """A default that was handed out and then edited is set from now on."""
        if not self._lent or not (edited := {name: one for name, one in self._lent.items() if _is_edited(name, one)}):
            return
        if self._applied() or self._is_current():
            return self._keep(self._fitted | edited)
        meant_for = self._lent_for if edited.keys() - {"temperature"} else None
        self._keep(self._copies({"fingerprint": fingerprint(self) if meant_for is None else meant_for}) | edited)

    def _adopt_loaded(self) -> None:
        """Values that have no fingerprint, as those of format 1, belong to the weights that the head has now."""
        if self._fitted and "fingerprint" not in self._fitted and can_inspect(first_parameter(self)):
            self._fitted = self._fitted | self._copies({"fingerprint": fingerprint(self)})

    # The part of the values in `to`, `state_dict` and `load_state_dict`.

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if can_inspect(first_parameter(self)):
            self._adopt_edits()
        forget_findings(self)
        super()._apply(fn, recurse)
        vars(self).update(_fitted={name: self._value(name) for name in self._fitted}, _lent={})
        return self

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
        is_loaded = any(key.startswith(prefix) for key in state_dict)
        names = [name for name in (*SAVED, FORMAT1_WITNESS) if applies(self, name) and prefix + name in state_dict]
        saved = {name: state_dict.pop(prefix + name) for name in names} or metadata.get("fitted", {})
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, unexpected, errors)
        if FORMAT1_WITNESS in saved:
            saved = migrated_from_format1(saved, self.weight, self.bias)
        if misfits := [name for name in saved.keys() & STEPS.keys() if saved[name].shape != self._default(name).shape]:
            errors += [
                f"size mismatch for {name}: {tuple(saved[name].shape)} is not that of this head." for name in misfits
            ]
        elif is_loaded:
            self.forget_fitted()
            self._keep(self._copies(saved))
        if "cutoffs" in self._fitted and "cutoff_basis" not in self._fitted:
            self._fitted = self._fitted | self._copies({"cutoff_basis": self._cutoff_basis()})


def _is_edited(name: str, lent: Tensor) -> bool:
    """CUDA is waited for only if torch has seen a write."""
    return (can_read(lent) or version_of(lent) > 0) and lent.ravel().tolist() != [STEPS[name].default] * lent.numel()


def _cannot_hash() -> bool:
    return torch.onnx.is_in_onnx_export() or torch.jit.is_tracing()


def saved_values(head: CalibratedLinear) -> dict[str, Tensor]:
    """All that is set, by the names that it is saved under."""
    head._adopt_edits()
    names = [name for name in SAVED if name != "cutoff_basis" or "cutoffs" in head._fitted]
    return (
        {name: head._fitted[name] for name in names if name in head._fitted}
        if head._fitted.keys() & STEPS.keys()
        else {}
    )


def _save_fitted(head: Any, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any]) -> None:
    """The training priors alone go into the metadata, so that the keys of a head that `fit` has set are still those of
    an `nn.Linear`."""
    values = saved_values(head)
    if values.keys() - {"priors", "fingerprint"}:
        state_dict.update({prefix + name: value for name, value in values.items()})
    elif values:
        metadata["fitted"] = values


def _adopt_loaded(head: Any, incompatible_keys: Any) -> None:
    """After the submodules have their weights too."""
    head._adopt_loaded()
    if "priors" in head._fitted and can_inspect(first_parameter(head)):
        head._find_pins()


@torch.no_grad()
def add_classes(head: Any, count: int) -> None:
    if isinstance(count, bool) or not isinstance(count, Integral) or count < 0:
        raise InputError(f"count is {count!r:.60}; give the number of classes to add.")
    if not all(is_plain(head._parameters.get(name)) for name in ("weight", "bias") if getattr(head, name) is not None):
        raise InputError("this head's weight is adapted, parametrized or sharded; add the classes before that.")
    head.predictor()  # which refuses a calibration that is stale
    if not count:
        return
    fitted = {name: one for name, one in head._fitted.items() if name not in ("pins", "fingerprint")}
    fitted["priors"], old = head.priors, {name: one for name, one in head._parameters.items() if one is not None}
    gaps = {"weight": 0.0, "bias": _GAP / (head._logit_scale or 1)}
    grown = {name: head._with_more_classes(old[name], int(count), gap) for name, gap in gaps.items() if name in old}
    for name, values in grown.items():
        setattr(head, name, nn.Parameter(values, old[name].requires_grad))
    head.out_features = len(head.weight)
    head.forget_fitted()
    if not head.weight.is_meta:
        padded = {name: _padded(name, value, int(count)) for name, value in fitted.items()}
        head._keep(head._copies(padded | {"fingerprint": fingerprint(head)}))
        head._find_pins()


def _padded(name: str, value: Tensor, count: int) -> Tensor:
    filling = _PADDING[name] if name in _PADDING else STEPS[name].default
    return torch.cat([value, value.new_full((count,), filling)]) if value.ndim else value
