"""Arrays that mean something only together with the parameters, or with the loss scale."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gradjax.core.fp8 import in_new_loss_scale
from gradjax.core.loss_scale import LossScale
from gradjax.core.sharding.types import is_readable, on_host
from gradjax.core.trees import Path
from gradjax.training.adoption.parts import Leaf, Part, weights_for
from gradjax.transforms.guard_state import GuardState


def started_copies(fresh: list[Part], values: dict[Path, Any]) -> Iterator[tuple[Path, Any]]:
    """The copies of the parameters that start now, as `init` would make them of the adopted ones.

    `values` has the new array for each fresh path that gets one.
    """
    for part in fresh:
        for field in part.kind.copies:
            tree = part.trees.get((field,), {})
            started = [path for path, leaf in tree.items() if leaf.path not in values]
            for path, weight in weights_for(started, part.place, fresh).items():
                if weight.path in values:
                    yield tree[path].path, values[weight.path]


def rescaled_fp8_state(
    fresh: list[Part], saved: list[Part], sources: dict[Path, Leaf]
) -> dict[Path, Leaf]:
    """New sources for the fp8 state that was measured under another loss scale."""
    rescaled = {}
    for run in {part.run for part in fresh}:
        ours, theirs = ([part for part in parts if part.run == run] for parts in (fresh, saved))
        old, new = _loss_scale(theirs, {}), _loss_scale(ours, sources)
        if old is None or new is None or np.all(old == new):
            continue
        paths = [leaf.path for part in ours for leaf in part.weights if leaf.path in sources]
        arrays = {path: sources[path].value for path in paths}
        # Under `vmap`, each member has a loss scale and a vector of its own.
        factor = (new / old)[..., None] if new.ndim or old.ndim else new / old
        for path, array in in_new_loss_scale(arrays, factor).items():
            if array is not arrays[path]:
                rescaled[path] = sources[path]._replace(value=array)
    return rescaled


def _loss_scale(parts: list[Part], sources: dict[Path, Leaf]) -> np.ndarray | None:
    """The run's loss scale. Without a guard it is unknown, since the loop may have its own."""
    for part in parts:
        if part.node.is_a(LossScale):
            leaf = part.leaves["scale",]
            scale = sources.get(leaf.path, leaf).value
            return on_host(scale) if is_readable(scale) else None
    return np.ones((), np.float32) if any(part.node.is_a(GuardState) for part in parts) else None
