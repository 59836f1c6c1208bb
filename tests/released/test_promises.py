import json
import pickle
import pkgutil

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization

import gradjax
from tests.helpers import close, finite, identical, norm64
from tests.released import surface

SAVED = sorted(surface.HERE.glob("format-*/*.msgpack"))


def test_released_names_and_signatures_still_work():
    released, now = json.loads((surface.HERE / "api.json").read_text()), surface.api()
    assert now.keys() <= released.keys(), "Record new names: python -m tests.released.record"
    for name, before in released.items():
        if "interop" not in name or "gradjax.interop" in surface.MODULES:
            added = [p for p in now[name] if p not in before]
            assert [p for p in now[name] if p in before] == before, name
            assert all(p.startswith("*") and "=" in p for p in added), name


def adagc_history():
    """Each leaf's history in the saved run, by the rule of the AdaGC paper."""
    steps = [step for step in surface.gradients(6) if finite(step)]
    norms = np.array([[norm64(step["b"]), norm64(step["w"])] for step in steps])
    totals = np.linalg.norm(norms[:2], axis=1, keepdims=True)
    history = (norms[:2] * np.minimum(1, 9 / totals)).min(0)
    for norm in norms[2:]:
        history = 0.9 * history + 0.1 * np.minimum(norm, 1.2 * history)
    return np.float32(history)


@pytest.fixture(scope="module")
def unbroken():
    """The saved run, made again. Two fields follow the rules of the release that saved it."""
    states = surface.states(6)
    # Its `step` did not count the overflow.
    states["train_state"] = states["train_state"].replace(step=jnp.int32(5))
    states["leaf_history"] = states["leaf_history"]._replace(history_norms=adagc_history())
    return states


@pytest.mark.filterwarnings("ignore:Sharding info not provided")
def test_saved_states_open_whole(unbroken):
    fresh, seen = surface.states(0), set()
    for path in SAVED:
        raw = serialization.msgpack_restore(path.read_bytes())
        target = {name: fresh[name] for name in raw}
        from_flax = serialization.from_state_dict(target, raw)
        with ocp.StandardCheckpointer() as checkpointer:
            identical(checkpointer.restore(path.with_suffix(""), target), from_flax)
        identical(serialization.to_state_dict(from_flax), raw)
        for name, state in from_flax.items():
            assert jax.tree.map(lambda x: (x.shape, x.dtype), state) == jax.tree.map(
                lambda x: (x.shape, x.dtype), fresh[name]
            )
            # The fields must still mean the same, as well as load.
            close(jax.tree.leaves(state), jax.tree.leaves(unbroken[name]), 1e-4)
        seen |= raw.keys()
    assert seen == fresh.keys(), "Record new kinds of state: python -m tests.released.record"


def test_released_metric_keys_are_still_reported(unbroken):
    released = json.loads((surface.HERE / "metrics.json").read_text())
    now = surface.metric_keys(unbroken)
    assert now.keys() == released.keys(), "Record new keys: python -m tests.released.record"
    for name, keys in released.items():
        assert set(keys) <= set(now[name]), name


def test_a_saved_nnx_optimizer_goes_back_into_a_live_one():
    saved = serialization.msgpack_restore((SAVED[0].parent / "states-2.msgpack").read_bytes())
    optimizer = surface.nnx_optimizer([])
    state = nnx.state(optimizer)
    nnx.replace_by_pure_dict(state, nnx.restore_int_paths(saved["nnx_optimizer"]))
    nnx.update(optimizer, state)
    assert optimizer.step[...] == 6
    assert gradjax.metrics(optimizer)["skipped_steps"] == 1


def test_pickled_states_open_as_the_same_classes(unbroken):
    pickled = {}
    for path in surface.HERE.glob("format-*/*.pickle"):
        pickled |= pickle.loads(path.read_bytes())
    now = surface.picklable(unbroken)
    assert jax.tree.structure(pickled) == jax.tree.structure(now)
    close(pickled, now, 1e-4)


@pytest.mark.parametrize(
    "path",
    [
        "gradjax.core.layout:Layout",
        "gradjax.core.prefix:Prefix",
        "gradjax.core.stats:GradientStats",
        "gradjax.core.stats:Spread",
        "gradjax.training.train_state:TrainState",
        "gradjax.transforms.guard:Guard",
        "gradjax.transforms.noise_estimate:NoiseEstimate",
    ],
)
def test_other_classes_that_a_pickle_may_name_still_import(path):
    assert pkgutil.resolve_name(path).__name__ == path.partition(":")[2]
