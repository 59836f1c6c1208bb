"""Arrays that mean something only together with the parameters, or with the loss scale."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gradjax.core.fp8 import in_new_loss_scale
from gradjax.core.loss_scale import LossScale
from gradjax.core.sharding.types import on_host
from gradjax.core.trees import Path
from gradjax.training.adoption.parts import Leaf, Part, weights_for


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
        arrays = {
            x.path: sources[x.path].value for p in ours for x in p.weights if x.path in sources
        }
        # Parameters that were saved on their own do not tell their loss scale.
        if all(len(part.weights) == len(part.leaves) for part in theirs):
            continue
        old, new = _loss_scale(theirs, {}), _loss_scale(ours, sources)
        if np.any(old != new):
            for path, array in in_new_loss_scale(arrays, (new / old)[..., None]).items():
                if array is not arrays[path]:
                    rescaled[path] = sources[path]._replace(value=array)
    return rescaled


def _loss_scale(parts: list[Part], sources: dict[Path, Leaf]) -> np.ndarray:
    leaves = [part.leaves["scale",] for part in parts if part.node.is_a(LossScale)]
    return on_host(sources.get(leaves[0].path, leaves[0]).value if leaves else np.float32(1))
