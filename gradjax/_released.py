"""The old paths of the classes of states, by which the pickles of earlier releases name them.

This is all the code that exists only to open old data. The fields of the states have not changed,
so checkpoints of Orbax and Flax need none, and `adopt` opens those of other arrangements.
"""

import importlib
import sys
import types
from typing import Any

from gradjax.pipeline.layer_norms import LayerNorms
from gradjax.transforms import noise
from gradjax.transforms.noise.transforms import AdaScaleState

# For each module that is gone, the modules that hold its classes now.
_MOVED = {
    "core.layout": ["core.sharding.layout"],
    "core.stats": ["core.gradient_stats"],
    "transforms.averages": ["transforms.window"],
    "transforms.batching.accumulate": ["pipeline.accumulate"],
    "transforms.batching.adaptive_batch": ["pipeline.adaptive_batch"],
    "transforms.batching.batch": ["pipeline.batch", "pipeline.accumulate"],
    "transforms.guard": ["pipeline.guard", "pipeline.pipeline"],
    "transforms.guard_state": ["pipeline.guard", "pipeline.pipeline"],
    "transforms.layers.leaf_history": ["transforms.leaf_history"],
    "transforms.layers.spike_record": ["pipeline.layer_norms"],
    "transforms.layers.state": ["pipeline.layer_norms"],
    "transforms.noise_estimate": ["transforms.noise.estimate"],
    "transforms.noise_tracker": ["transforms.noise.transforms"],
    "transforms.rounding.master_weights": ["pipeline.master_weights"],
    "transforms.rounding.stochastic": ["pipeline.stochastic_rounding"],
    "transforms.spike_skipping": ["pipeline.spikes"],
    "transforms.spike_state": ["pipeline.spikes"],
}


def _without_loss_key(state: Any, loss_key: str | None) -> Any:
    """The state of `skip_spikes` was once pickled together with that setting."""
    return state


_RENAMED = {"Layers": LayerNorms, "with_loss_key": _without_loss_key}

for _path, _modules in _MOVED.items():
    _old = sys.modules[f"gradjax.{_path}"] = types.ModuleType(f"gradjax.{_path}")
    vars(_old).update(_RENAMED)
    for _module in _modules:
        _members = vars(importlib.import_module(f"gradjax.{_module}"))
        vars(_old).update({name: x for name, x in _members.items() if isinstance(x, type)})
vars(noise)["AdaScaleState"] = AdaScaleState
