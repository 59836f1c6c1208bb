"""What goes with the model's weights: their remainders, copies of them, and fp8 state."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradjax.core.fp8 import in_new_loss_scale, is_scaled
from gradjax.core.loss_scale import LossScale
from gradjax.core.numerics import widen
from gradjax.core.registry import is_from_optax
from gradjax.core.sharding.types import is_readable, on_host
from gradjax.core.trees import Path, endings, has_16_bits, name_of, shared_depth, some_of
from gradjax.pipeline import formats
from gradjax.pipeline.guard import GuardState
from gradjax.pipeline.master_weights import MASTER_WEIGHTS
from gradjax.training.adoption.parts import Leaf, Part
from gradjax.training.adoption.plan import Plan, dtype_of

# The fields in which optax's optimizers begin with a copy of the parameters.
COPIES = {"z", "x0", "params0", "init_params", "init_particles", "cache"}


def join_remainders(plan: Plan) -> None:
    """Makes one float32 array of a saved weight and its remainder, if the weight is to change."""
    joins_all = plan.converts and _masters(plan.fresh) and any(p.weights for p in plan.fresh)
    joined: dict[Path, Leaf] = {}
    for part in _masters(plan.saved):
        new_dtypes = defaultdict(set)
        ours = _weights_for(plan.origins or part.parameters, part.path, plan.fresh)
        for path, weight in ours.items():
            for origin in plan.origins_of(path):
                new_dtypes[origin].add(dtype_of(weight.value))
        for path, weight in _weights_for(part.parameters, part.path, plan.saved).items():
            if joins_all or new_dtypes[path] - {dtype_of(weight.value)}:
                remainder = part.leaves["remainders", *path]
                exact = jax.jit(formats.join)(widen(weight.value), remainder.value)
                joined[weight.path] = Leaf(weight.path, exact, (weight.path, remainder.path))
    spent = {leaf.sources[1] for leaf in joined.values()}
    plan.saved = [
        part.with_leaves({p: joined.get(x.path, x) for p, x in part.leaves.items()}).without(spent)
        for part in plan.saved
    ]


def split_remainders(plan: Plan) -> None:
    """Keeps the bits that a fresh 16-bit weight has no room for in its remainder."""
    for part in _masters(plan.fresh):
        for path, weight in _weights_for(part.parameters, part.path, plan.fresh).items():
            dtype = dtype_of(weight.value)
            if weight.path in plan.sources and dtype_of(plan.values[weight.path]) != dtype:
                exact = jnp.float32(plan.values[weight.path])
                rounded, rest = jax.jit(formats.split, static_argnums=1)(exact, dtype)
                plan.values[weight.path] = rounded.astype(dtype)
                remainder = Leaf(weight.path, rest, plan.sources[weight.path])
                plan.take(part.leaves["remainders", *path], remainder)


def note_rounding(plan: Plan) -> None:
    """Names the weights that are cast to a 16-bit dtype, and have no remainder."""
    rounded = [
        name_of(path)
        for path, weight in plan.fresh_weights().items()
        if path in plan.sources and has_16_bits(weight)
        if dtype_of(plan.values[path]) != dtype_of(weight)
    ]
    if rounded:
        plan.notes.append(
            f"The saved values of {some_of(rounded)} are rounded to their new 16-bit dtype. "
            "Under gradjax.master_weights they would lose no bit."
        )


def start_copies(plan: Plan) -> None:
    """Gives the adopted weights to an optimizer that starts now, and begins with a copy of them."""
    for part in plan.fresh:
        for field in COPIES if is_from_optax(part.kind.cls) else ():
            copy = part.trees.get((field,), {})
            for path, weight in _weights_for(copy, part.path, plan.fresh).items():
                if weight.path in plan.values:
                    plan.values.setdefault(copy[path].path, plan.values[weight.path])


def rescale_fp8_state(plan: Plan) -> None:
    """Moves the fp8 state of one run into its new loss scale."""
    carried = {path: plan.values[path] for path in plan.fresh_weights() if path in plan.sources}
    factor = change_of_loss_scale(plan)
    if factor is not None:
        plan.values |= in_new_loss_scale(carried, factor)
    elif any(map(is_scaled, carried)) and _loss_scale(plan.saved, {}) is None:
        scale = _loss_scale(plan.fresh, plan.values)
        if scale is not None and np.any(scale != 1):
            plan.notes.append(
                "The fp8 state goes on unchanged, because saved does not tell its loss scale. If "
                "that was another one, the first step's gradients do not fit the layers' range. "
                "Pass the whole saved state, with its guard."
            )


def change_of_loss_scale(plan: Plan) -> Any:
    """The factor from the saved loss scale of one run to the new one, if it is known to differ."""
    old, new = _loss_scale(plan.saved, {}), _loss_scale(plan.fresh, plan.values)
    return None if old is None or new is None or np.all(old == new) else new / old


def _loss_scale(parts: list[Part], values: dict[Path, Any]) -> np.ndarray | None:
    """The run's loss scale. Without a guard it is unknown, since the loop may have its own."""
    for part in parts:
        if part.node.is_a(LossScale):
            leaf = part.leaves["scale",]
            scale = values.get(leaf.path, leaf.value)
            return on_host(scale) if is_readable(scale) else None
    return np.ones((), np.float32) if any(part.node.is_a(GuardState) for part in parts) else None


def _weights_for(parameters: Iterable[Path], start: Path, parts: list[Part]) -> dict[Path, Leaf]:
    """The model's arrays that the optimizer at `start` knows by these paths, if there are any."""
    candidates: dict[Path, list[Leaf]] = {path: [] for path in parameters}
    for leaf in (leaf for part in parts for leaf in part.weights):
        for ending in candidates.keys() & endings(leaf.path):
            candidates[ending].append(leaf)
    # Of several models, the nearest is that of this optimizer.
    return {
        path: min(leaves, key=lambda leaf: (-shared_depth(leaf.path, start), len(leaf.path)))
        for path, leaves in candidates.items()
        if leaves
    }


def _masters(parts: list[Part]) -> list[Part]:
    return [part for part in parts if part.kind is MASTER_WEIGHTS]
