"""Finding where a traced loss applies its weights, and where it takes a softmax of attention.

Each value is marked as a weight, as data, or as neither. Data also remembers the weights that it
has last passed, so that attention logits can be named after the weight of their keys.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp

from gradjax.core import jaxprs
from gradjax.core.jaxprs import NO_MARKS, Marks, Scope, joined, name_of
from gradjax.core.sharding import types
from gradjax.core.trees import Path

DATA: Marks = frozenset({"data"})
_PRODUCTS = {"dot_general", "conv_general_dilated", "ragged_dot", "ragged_dot_general"}
_SUMS_OVER_DEVICES = {"psum", "psum_invariant", "reduce_scatter"}
_TAKE_A_PART = {"slice", "dynamic_slice", "gather", "rev", "split", "concatenate", "pad"}
_CASTS = {"convert_element_type", "pvary", "sharding_constraint", "reshard", "name"}
# What each `_Step` may pass through. A maximum of a softmax's rows does so before it is subtracted.
_KEEP_A_STEP = {
    "product": _CASTS,
    "maximum": _CASTS | {"max", "pmax", "select_n", "stop_gradient", "broadcast_in_dim", "reshape"},
    "difference": _CASTS | {"select_n"},
}
# These may apply a weight where no measurement can follow, as may custom calls and callbacks.
_OPAQUE = {"while", "ffi_call", "pallas_call"}
# `rewriting.py` can bring measurements out of these.
_TRANSPARENT = {*jaxprs.CALLS, "scan", "cond", "shard_map"}


@dataclasses.dataclass(frozen=True)
class Weight:
    """Marks a parameter, or what has been made of it without any data.

    Attributes:
        scans: The identities of the scans that run over its layers.
        is_whole: Whether it still has all its layers in their order.
    """

    path: Path
    size: int
    scans: tuple[int, ...] = ()
    is_whole: bool = True


@dataclasses.dataclass(frozen=True)
class _After:
    """Marks data whose latest product or lookup was with this weight."""

    weight: Weight
    is_product: bool


@dataclasses.dataclass(frozen=True)
class _Logits:
    """Marks a product of two activations, of which the one after `key` spans `axis`."""

    key: Weight
    axis: int


@dataclasses.dataclass(frozen=True)
class _Step:
    """Marks how far a value has come since `tap`: "product", "maximum" or "difference"."""

    name: str
    tap: "Tap"


@dataclasses.dataclass(frozen=True)
class Tap:
    """An equation whose result is measured. For attention, that is the maximum of each row."""

    site: tuple[int, ...]
    weight: Weight
    is_attention: bool
    equation: Any = dataclasses.field(compare=False)
    scope: Scope = dataclasses.field(compare=False)

    @property
    def custom_call(self) -> Any:
        """The outermost function around it that has a derivative of its own, if there is one."""
        return next((outer for outer in self.scope if name_of(outer).startswith("custom_")), None)

    @property
    def place_in_custom_call(self) -> int | None:
        """Which result of that function it is. Only then does it have a gradient."""
        results = jaxprs.opened(jaxprs.bodies(self.custom_call)[0])[0].outvars
        return next((i for i, own in enumerate(results) if own is self.equation.outvars[0]), None)


class Taps:
    """The taps of one jaxpr that has no inputs, given the marks of its constants."""

    def __init__(self, jaxpr: Any, constants: list[Marks]) -> None:
        self._found: dict[tuple[int, ...], Tap] = {}
        self._hidden: set[Path] = set()
        self._shares_activations = False
        jaxprs.follow(jaxpr, [], self._rule, constants, _row_rule)

    def visible(self) -> list[Tap]:
        """The taps of those weights whose uses can all be measured."""
        taps = self._found.values()
        inside = [tap for tap in taps if not _TRANSPARENT.issuperset(map(name_of, tap.scope))]
        hidden = {(tap.weight.path, tap.is_attention) for tap in inside}
        hidden |= {(path, False) for path in self._hidden}
        return [tap for tap in taps if (tap.weight.path, tap.is_attention) not in hidden]

    def has_gradient(self, tap: Tap) -> bool:
        """Whether the backward pass computes the loss's gradient at the tap."""
        # Without types, devices that share an activation hold unknown shares of its gradient.
        is_typed = all(outer.params.get("check_vma", True) for outer in tap.scope)
        is_typed &= not self._shares_activations or all(map(types.is_typed, types.manual_axes()))
        if tap.is_attention or not is_typed:
            return False
        return tap.custom_call is None or tap.place_in_custom_call is not None

    def _rule(self, equation: Any, operands: list[Marks], scope: Scope) -> Marks:
        name = name_of(equation)
        site = tuple(map(id, (*scope, equation)))
        # A loop is followed several times, and only the last time counts.
        self._found.pop(site, None)
        weights = [_weights_in(marks) for marks in operands]
        marks = joined(operands)

        def tapped(weight: Weight | None) -> Marks:
            if weight is None:
                return DATA
            if not _is_plain(equation):
                self._hidden.add(weight.path)
            tap = self._found[site] = Tap(site, weight, False, equation, scope)
            return DATA | {_After(weight, name not in _TAKE_A_PART), _Step("product", tap)}

        if name in _PRODUCTS:
            are_data = [own >= DATA for own in operands[:2]]
            if all(are_data):
                return DATA | _logits_of(equation, operands)
            return tapped(_main(weights[are_data[0]])) if any(are_data) else NO_MARKS
        if name in ("gather", "dynamic_slice") and weights[0]:
            is_lookup = _takes_rows(equation) and (name == "gather" or marks >= DATA)
            return tapped(_main(weights[0])) if is_lookup else _of_weights(name, operands[0])
        if name in _OPAQUE or name.startswith("custom_") or "callback" in name:
            self._hidden.update(weight.path for own in weights for weight in own)
        if not marks >= DATA:
            return _of_weights(name, marks)

        steps = [mark for mark in marks if isinstance(mark, _Step)]
        if name in (*_SUMS_OVER_DEVICES, "all_gather") and equation.outvars[0].aval.ndim > 1:
            self._shares_activations = True
        for step in steps:
            if step.name == "product" and name in _SUMS_OVER_DEVICES and len(operands) == 1:
                # Each device had only a part of the sum.
                self._found.pop(step.tap.site, None)
                return tapped(step.tap.weight)
            if step.name == "difference" and name == "exp":
                self._found[step.tap.site] = step.tap
        passed = DATA | {mark for mark in marks if isinstance(mark, _After)}
        passed |= _moved_logits(equation, marks)
        if name == "reduce_max":
            # A maximum over keys becomes a tap once it is subtracted before an `exp`.
            logits = [mark for mark in marks if isinstance(mark, _Logits)]
            key = _main(mark.key for mark in logits if mark.axis in equation.params["axes"])
            if key:
                return passed | {_Step("maximum", Tap(site, key, True, equation, scope))}
        if name == "sub":
            maxima = [step for step in steps if step.name == "maximum" and step in operands[1]]
            return passed | {_Step("difference", step.tap) for step in maxima}
        return passed | {step for step in steps if name in _KEEP_A_STEP[step.name]}


def _weights_in(marks: Marks) -> list[Weight]:
    return [] if marks >= DATA else [mark for mark in marks if isinstance(mark, Weight)]


def _main(weights: Iterable[Weight]) -> Weight | None:
    """The largest, as a kernel is beside its scales. Of several equal ones, none is."""
    ranked = sorted(weights, key=lambda own: (-own.size, own.path, own.scans, own.is_whole))
    rivals = {own.path for own in ranked if own.size == ranked[0].size}
    return ranked[0] if len(rivals) == 1 else None


def _row_rule(scan: Any, marks: Marks) -> Marks:
    layers = [own for own in _weights_in(marks) if own.is_whole]
    in_scan = {dataclasses.replace(own, scans=(*own.scans, id(scan))) for own in layers}
    return marks.difference(layers) | in_scan


def _of_weights(name: str, marks: Marks) -> Marks:
    """The marks of a result that depends on no data."""
    if name in ("concatenate", "stack") and len({own.path for own in marks}) > 1:
        return NO_MARKS
    if name in _TAKE_A_PART:
        return frozenset(dataclasses.replace(own, is_whole=False) for own in marks)
    return marks


def _takes_rows(equation: Any) -> bool:
    """Whether it looks rows up in a table, and does not choose whole matrices, as of experts."""
    *leading, last = equation.params["slice_sizes"]
    return all(size == 1 for size in leading) and last in (1, equation.invars[0].aval.shape[-1])


def _is_plain(equation: Any) -> bool:
    """Whether the result is an activation. One of fp8 or integers still lacks its scale."""
    values = [*equation.invars[:1], *equation.outvars]
    dtypes = [value.aval.dtype for value in values]
    return all(jnp.issubdtype(dtype, jnp.inexact) and dtype.itemsize > 1 for dtype in dtypes)


def _logits_of(equation: Any, operands: list[Marks]) -> set[_Logits]:
    """Either operand of a product may turn out to be the keys."""
    if name_of(equation) != "dot_general":
        return set()
    summed, batched = equation.params["dimension_numbers"]
    keys: list[Weight | None] = []
    for place, marks in enumerate(operands):
        after = [mark for mark in marks if isinstance(mark, _After)]
        products = [mark for mark in after if mark.is_product]
        free = equation.invars[place].aval.ndim - len(summed[place]) - len(batched[place])
        keys += [_main(mark.weight for mark in products or after)] * free
    return {_Logits(key, axis) for axis, key in enumerate(keys, len(batched[0])) if key}


def _moved_logits(equation: Any, marks: Marks) -> set[_Logits]:
    """The marks of logits, with the axes that the keys span in the result."""
    logits = [mark for mark in marks if isinstance(mark, _Logits)]
    if not logits or not equation.outvars:
        return set()
    name = name_of(equation)
    before = max((own.aval.shape for own in equation.invars), key=len)
    after = equation.outvars[0].aval.shape
    if name == "transpose":
        axes = {old: new for new, old in enumerate(equation.params["permutation"])}
    elif name == "broadcast_in_dim":
        axes = dict(enumerate(equation.params["broadcast_dimensions"]))
    elif name in ("reshape", "squeeze"):
        axes = {len(before) - 1: len(after) - 1} if before[-1:] == after[-1:] else {}
    else:
        axes = {axis: axis for axis in range(len(after))} if len(before) == len(after) else {}
    return {_Logits(mark.key, axes[mark.axis]) for mark in logits if mark.axis in axes}
