"""Float32 training of 16-bit parameters, by keeping what their rounding has cut off."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from gradjax.core.norms.grouping import SMALL_LEAF, false_after
from gradjax.core.numerics import widen
from gradjax.core.registry import declare
from gradjax.core.sharding import types
from gradjax.core.trees import (
    Leaves,
    Tree,
    gradients,
    has_16_bits,
    map_named,
    name_of,
    named_leaves,
    with_leaves,
)
from gradjax.pipeline import formats
from gradjax.pipeline.call import Call
from gradjax.pipeline.formats import in_float32, leaves_in_16_bits
from gradjax.pipeline.pipeline import Pipeline, Stages, Update


class MasterWeightsState(NamedTuple):
    """The state of `master_weights`.

    Attributes:
        remainders: For each 16-bit parameter what `formats.split` left of it, and else `None`.
    """

    remainders: Tree
    inner_state: Tree


MASTER_WEIGHTS = declare(
    MasterWeightsState,
    "the remainders of master_weights",
    stage="rounding",
    wrapper="master_weights",
    param_shaped=("remainders",),
    optional=("remainders",),
)


def master_weights(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Trains 16-bit parameters exactly as `tx` would train float32 ones on the same gradients.

    A small step that is added to a bfloat16 weight is rounded away. This wrapper keeps the bits
    that were rounded off, as Megatron-LM does, so that weight and remainder together are a float32:

        master = join(weight, remainder)
        master += tx(gradient, master)
        weight, remainder = split(master)

    The remainder takes two bytes for a bfloat16 weight and four for a float16 one. Wider leaves
    pass through. A weight that is changed from outside keeps its new value.

    `update` needs `params`. Its updates are float32, and `optax.apply_updates` turns them into the
    intended 16-bit values. Nothing may change them afterwards, so schedules and weight decay go
    into `tx`.

    Args:
        tx: The whole optimizer, with any clipping. It sees float32 parameters and gradients.

    Examples:
        >>> tx = gradjax.master_weights(optax.sgd(0.001))
        >>> weight = jnp.ones((), jnp.bfloat16)
        >>> state = tx.init(weight)
        >>> for _ in range(125):
        ...     update, state = tx.update(1.0, state, weight)
        ...     weight = optax.apply_updates(weight, update)
        >>> print(weight)
        0.875
    """
    return Pipeline.of(tx).with_stage(rounding=MasterWeights()).transformation()


class MasterWeights:
    """The rule of `master_weights`."""

    name = "master_weights"

    def start(self, tx: Any, params: Tree) -> tuple[MasterWeightsState, Tree]:
        """Remainders of zero, and the optimizer's state for float32 parameters."""
        zeros = {
            path: types.zeros_like(leaf, formats.remainder_dtype(leaf.dtype))
            for path, leaf in leaves_in_16_bits(params).items()
        }
        remainders = map_named(lambda path, _: zeros.get(path), params)
        return MasterWeightsState(remainders, None), tx.init(in_float32(params))

    def step(self, state: Stages, batch: Call, update: Update, tx: Any) -> tuple[Tree, Any, Tree]:
        """The rounded updates, and the new states of this stage and of the optimizer."""
        weights = leaves_in_16_bits(batch.params)
        old = dict(named_leaves(state.rounding.remainders))
        _check_dtypes(batch.params, old)
        masters = {path: formats.join(widen(x), old[path]) for path, x in weights.items()}
        updates, optimizer = update(state.optimizer, with_leaves(batch.params, masters))

        masters = formats.after_updates(masters, updates)
        dtypes = tuple(weights[path].dtype for path in masters)
        pairs = _split_all(list(masters.values()), [old[path] for path in masters], dtypes)
        changes = {}
        remainders = {}
        for path, (rounded, remainder) in zip(masters, pairs, strict=True):
            changes[path] = formats.update_to(rounded, weights[path])
            remainders[path] = remainder
        rounding = MasterWeightsState(with_leaves(state.rounding.remainders, remainders), None)
        return with_leaves(updates, changes), rounding, optimizer


def _check_dtypes(params: Tree, remainders: Leaves) -> None:
    for path, leaf in gradients(params).items():
        remainder = remainders.get(path)
        if remainder is None:
            fits = not has_16_bits(leaf)
        else:
            fits = has_16_bits(leaf) and remainder.dtype == formats.remainder_dtype(leaf.dtype)
        if not fits:
            raise ValueError(
                f"The parameter '{name_of(path)}' is {leaf.dtype}, but master_weights was "
                "initialized with another dtype. Cast the parameters before init, or use "
                "gradjax.adopt(fresh_state, saved_state). Apply the updates with "
                "optax.apply_updates, which keeps the dtype, and not with Equinox's function."
            )


@functools.partial(jax.jit, static_argnums=2)
def _split_all(
    leaves: list[Array], old_remainders: list[Array], dtypes: tuple[Any, ...]
) -> list[tuple[Array, Array]]:
    """`formats.split` of each leaf."""
    return lax.platform_dependent(
        leaves,
        cpu=lambda leaves: _split_in_turn(leaves, old_remainders, dtypes),
        default=lambda leaves: list(map(formats.split, leaves, dtypes)),
    )


def _split_in_turn(
    leaves: list[Array], old_remainders: list[Array], dtypes: tuple[Any, ...]
) -> list[tuple[Array, Array]]:
    """The same for a CPU, on one large leaf after the other, so that they share a buffer.

    XLA writes a weight and its remainder in separate loops, and each needs both old ones, so it
    would copy them all. It does store a quotient, and a division by 1 thus makes it keep the new
    float32 value in their place. That 1 is known only once the leaf before has been written.
    """
    pairs = []
    last: Any = None
    for leaf, old, dtype in zip(leaves, old_remainders, dtypes, strict=True):
        takes_a_turn = leaf.size > SMALL_LEAF and types.is_whole(leaf) and types.is_whole(old)
        if takes_a_turn:
            is_next = last is not None and types.varying(last) == types.varying(leaf)
            leaf = leaf / jnp.where(false_after(last if is_next else old), leaf, 1)
        pairs.append(formats.split(leaf, dtype))
        if takes_a_turn:
            last = pairs[-1][1]
    return pairs
