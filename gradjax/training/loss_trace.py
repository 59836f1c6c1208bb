"""Reading a second trace of the loss, to refuse a loss that would give a wrong gradient."""

import enum
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradjax.core import jaxprs
from gradjax.core.jaxprs import NO_MARKS, Marks, Scope, follow, joined
from gradjax.core.sharding import collectives, types
from gradjax.core.sharding.traffic import Traffic
from gradjax.core.sharding.types import Axes
from gradjax.core.trees import Leaves, Path, Tree, is_key, name_of

# A count stays one under these, as in `jnp.maximum(mask.sum(), 1)` and `mask.sum() + 1e-8`.
_KEEP_A_COUNT = {
    *("add", "mul", "max", "min", "clamp", "select_n"),
    *("convert_element_type", "stop_gradient", "copy", "pvary", "reshape", "broadcast_in_dim"),
}


class _Mark(enum.Enum):
    """What a value depends on, or what it is."""

    BATCH = enum.auto()
    PARAMETER = enum.auto()
    FIXED_KEY = enum.auto()
    # It differs between the pieces of a batch although it is no part of it, as `rng=` does.
    VARIES = enum.auto()
    ONE_ROW = enum.auto()
    SQUARE = enum.auto()
    # A sum over all rows of something that depends on the batch alone.
    COUNT = enum.auto()
    # Such a count after a division, as in `mask.mean()`.
    SHARE = enum.auto()
    # Such a count after a sum over the devices.
    GLOBAL = enum.auto()
    OVER_A_COUNT = enum.auto()
    OVER_A_GLOBAL_COUNT = enum.auto()


class LossTrace:
    """The jaxpr of the loss on one microbatch. The loss is traced only once it is asked about."""

    def __init__(
        self, forward: Callable[..., Any], microbatch: Tree, varying: Tree, params: Leaves
    ) -> None:
        """`varying` is `(rng, carry)`. `forward(microbatch, rng, carry, params)` gives the loss."""
        self._forward = forward
        self.microbatch = microbatch
        self.params = params
        # These leaves can differ between devices or calls. Any other leaf is a constant.
        self.arrays = list(filter(_is_array, jax.tree.leaves(microbatch)))
        self._arguments = self.arrays, params, varying

    def microbatch_of(self, arrays: Iterable[Array]) -> Tree:
        """The microbatch with other `arrays`."""
        remaining = iter(arrays)
        return jax.tree.map(lambda x: next(remaining) if _is_array(x) else x, self.microbatch)

    @functools.cached_property
    def _closed(self) -> Any:
        def forward(arrays: list[Array], params: Leaves, varying: Tree) -> Any:
            return self._forward(self.microbatch_of(arrays), *varying, params)

        return jax.make_jaxpr(forward)(*self._arguments)

    @functools.cached_property
    def traffic(self) -> Traffic:
        """Which of the batch's arrays reach other devices."""
        return Traffic(self._closed.jaxpr, len(self.arrays))

    def is_masked_mean(self, or_over_devices: bool) -> bool:
        """Whether the loss divides by a count that the batch gives, as a mean over tokens does.

        A count that is summed over the devices first matters only with `or_over_devices`.
        """
        is_global = or_over_devices and _Mark.OVER_A_GLOBAL_COUNT in self._marks_of_loss
        return is_global or _Mark.OVER_A_COUNT in self._marks_of_loss

    @functools.cached_property
    def _marks_of_loss(self) -> Marks:
        try:
            return follow(self._closed.jaxpr, self._input_marks(), _counts_and_means)[0]
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            # Outside `jit`, a loss may branch on the values of its batch, and so have no trace.
            return NO_MARKS

    def check_reduced(self, loss: Array, axes: Axes) -> None:
        """JAX differentiates the sum of all devices' losses. Only `axis_name` makes that a mean."""
        for path, leaf in self.params.items():
            summed = types.without(types.varying(loss), types.varying(leaf))
            if summed:
                raise ValueError(
                    f"The loss differs between the devices on {summed[0]!r} and the parameter "
                    f"'{name_of(path)}' does not, so its gradient would be their sum. Add "
                    f"{summed[0]!r} to axis_name, or reduce the loss over it in loss_fn."
                )
        for axis in types.may_differ(loss, types.without(types.manual_axes(), axes)):
            devices = collectives.size((axis,))
            if devices > 1 and axis in self.traffic.axes_that_jax_differentiates():
                raise ValueError(
                    f"loss_fn exchanges values over the axis {axis!r}, which is not in axis_name, "
                    "and each device there has a loss of its own. The gradient would be that of "
                    f"their sum, up to {devices} times too large. Add {axis!r} "
                    "to axis_name, and name the parameters that are split over it in "
                    "sharded_over. Under check_vma=True, a jax.lax.pmean of the loss will do too."
                )

    def check_noise_differs(self, rows: int | None, microbatches: int, axes: Axes) -> None:
        """Raises if the pieces of a batch would all draw the same noise for their rows."""

        def is_shared(constant: Any) -> bool:
            is_raw_key = np.shape(constant) == (2,) and constant.dtype == jnp.uint32
            # `replicas=` maps only the batch, whatever the types say.
            mapped = microbatches == 1 and collectives.REPLICAS not in axes
            differs = mapped and types.may_differ(constant, axes) == axes
            return (is_key(constant) or is_raw_key) and not differs

        def rule(equation: Any, operands: list[Marks], scope: Scope) -> Marks:
            name, marks = jaxprs.name_of(equation), joined(operands)
            if name == "axis_index" and microbatches == 1:
                return frozenset({_Mark.VARIES})
            draws = name == "random_bits" and equation.outvars[0].aval.shape[:1] == (rows,)
            if draws and marks == {_Mark.FIXED_KEY}:
                raise ValueError(
                    "loss_fn draws noise for its rows from a key that is the same for every "
                    "microbatch and replica, so they would all get the same noise. Pass the key as "
                    "rng=, and loss_fn gets a distinct one for each under that name. To choose "
                    "the noise yourself, put it, or a key for each row, into the batch."
                )
            return marks

        keys = [frozenset([_Mark.FIXED_KEY] * is_shared(x)) for x in self._closed.consts]
        if any(keys):
            follow(self._closed.jaxpr, self._input_marks(), rule, keys)

    def check_gathers(self, layout: dict[Path, Any], axes: Axes) -> None:
        """Raises if a parameter that has no entry in `layout` is gathered over one of `axes`."""

        def rule(equation: Any, operands: list[Marks], scope: Scope) -> Marks:
            marks = joined(operands)
            if _Mark.BATCH in marks:
                return frozenset({_Mark.BATCH})
            over = types.as_axes(equation.params.get("axis_name"))
            if marks and jaxprs.name_of(equation) == "all_gather" and set(over) & set(axes):
                path = next(path for path in self.params if path in marks)
                raise ValueError(
                    f"loss_fn gathers the parameter '{name_of(path)}' over "
                    f"{over[0]!r}, but under pmap and check_vma=False it counts as whole, so the "
                    "gradients of its shards would be mixed. Say how the parameters are split, "
                    "with sharded_over= of value_and_grad or of TrainState.create."
                )
            return marks

        inputs: list[Marks] = [frozenset({_Mark.BATCH})] * len(self.arrays)
        inputs += [frozenset({path}) if layout[path] is None else NO_MARKS for path in self.params]
        follow(self._closed.jaxpr, inputs, rule)

    def _input_marks(self) -> list[Marks]:
        marks = zip((_Mark.BATCH, _Mark.PARAMETER, _Mark.VARIES), self._arguments, strict=True)
        return [frozenset({mark}) for mark, tree in marks for _ in jax.tree.leaves(tree)]


def runs_in_float16(backward: Callable[[Array], Any], seed: Array) -> bool:
    """Whether the backward pass, as `jax.vjp` returns it, holds a gradient in float16."""
    # What it has saved shows at no cost whether it may. Only then is it traced to make sure.
    if not any(getattr(x, "dtype", None) == jnp.float16 for x in jax.tree.leaves(backward)):
        return False

    def rule(equation: Any, operands: list[Marks], scope: Scope) -> Marks:
        marks = joined(operands)
        has_float16 = any(result.aval.dtype == jnp.float16 for result in equation.outvars)
        return marks | {"float16"} if marks and has_float16 else marks

    jaxpr = jax.make_jaxpr(backward)(seed).jaxpr
    return "float16" in joined(follow(jaxpr, [frozenset({"gradient"})], rule))


def _is_array(leaf: Any) -> bool:
    # Under a map, a NumPy array is a constant that all devices share.
    is_numpy = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf"
    return isinstance(leaf, Array) or (is_numpy and not types.manual_axes())


def _counts_and_means(equation: Any, operands: list[Marks], scope: Scope) -> Marks:
    """The rule that finds a count, and a division by it."""
    name, marks = jaxprs.name_of(equation), joined(operands)
    plain = marks - {_Mark.COUNT, _Mark.SHARE, _Mark.GLOBAL}
    if name in ("slice", "dynamic_slice"):
        takes_all_rows = equation.invars[0].aval.shape[:1] == equation.outvars[0].aval.shape[:1]
        return plain if takes_all_rows else plain | {_Mark.ONE_ROW}
    if name == "square" or (name == "integer_pow" and equation.params["y"] == 2):
        return plain | {_Mark.SQUARE}
    if name == "reduce_sum" and marks == {_Mark.BATCH} and not equation.outvars[0].aval.shape:
        # In a loop, this may be the count of one row.
        return plain if jaxprs.is_in_a_loop(scope) else plain | {_Mark.COUNT}
    if _divides_by_a_count(equation, operands):
        is_global = _Mark.GLOBAL in operands[-1]
        return plain | {_Mark.OVER_A_GLOBAL_COUNT if is_global else _Mark.OVER_A_COUNT}
    if _Mark.COUNT not in marks or _Mark.PARAMETER in marks or equation.outvars[0].aval.size > 1:
        return plain
    if name == "div" and not operands[1]:
        return marks | {_Mark.SHARE}
    if name.startswith("psum"):
        return marks | {_Mark.GLOBAL}
    return marks if name in _KEEP_A_COUNT else plain


def _divides_by_a_count(equation: Any, operands: list[Marks]) -> bool:
    name = jaxprs.name_of(equation)
    if not operands or _Mark.COUNT not in operands[-1]:
        return False
    if name != "div":
        return name == "integer_pow" and equation.params["y"] == -1
    if equation.invars[0].aval.shape:
        # `x / x.mean()` only scales an input.
        return _Mark.SHARE not in operands[1]
    # A quotient of two statistics of the batch is no mean of the loss.
    return _Mark.PARAMETER in operands[0] or not operands[0]
