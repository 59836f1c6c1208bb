"""The old paths of the classes of states, by which the pickles of earlier releases name them.

This is all the code that exists only to open old data. The fields of the states have not changed,
so checkpoints of Orbax and Flax need none, and `adopt` opens those of other arrangements.
"""

import sys
import types
from typing import Any

from gradjax.core import gradient_stats
from gradjax.core.sharding import layout
from gradjax.pipeline import (
    accumulate,
    adaptive_batch,
    batch,
    guard,
    layer_norms,
    master_weights,
    pipeline,
    spikes,
    stochastic_rounding,
)
from gradjax.transforms import leaf_history, noise, window
from gradjax.transforms.noise import estimate, tracker, transforms

# For each module that is gone, the modules that hold its classes now.
_MOVED = {
    "core.layout": [layout],
    "core.stats": [gradient_stats],
    "transforms.averages": [window],
    "transforms.batching.accumulate": [accumulate],
    "transforms.batching.adaptive_batch": [adaptive_batch],
    "transforms.batching.batch": [batch, accumulate],
    "transforms.guard": [guard, pipeline],
    "transforms.guard_state": [guard, pipeline],
    "transforms.layers.leaf_history": [leaf_history],
    "transforms.layers.spike_record": [layer_norms],
    "transforms.layers.state": [layer_norms],
    "transforms.noise_estimate": [estimate],
    "transforms.noise_tracker": [tracker],
    "transforms.rounding.master_weights": [master_weights],
    "transforms.rounding.stochastic": [stochastic_rounding],
    "transforms.spike_skipping": [spikes],
    "transforms.spike_state": [spikes],
}


def _without_loss_key(state: Any, loss_key: str | None) -> Any:
    """The state of `skip_spikes` was once pickled together with that setting."""
    return state


_RENAMED = {"Layers": layer_norms.LayerNorms, "with_loss_key": _without_loss_key}

for _path, _modules in _MOVED.items():
    _old = sys.modules[f"gradjax.{_path}"] = types.ModuleType(f"gradjax.{_path}")
    vars(_old).update(_RENAMED)
    for _module in _modules:
        vars(_old).update({name: x for name, x in vars(_module).items() if isinstance(x, type)})
vars(noise)["AdaScaleState"] = transforms.AdaScaleState
