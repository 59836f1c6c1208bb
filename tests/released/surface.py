"""The public names and the kinds of state, as today's code has them."""

import dataclasses
import functools
import importlib
import importlib.util
import inspect
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import gradjax
from tests.helpers import random_tree
from tests.transforms.catalog import TRANSFORMS

HERE = Path(__file__).parent
MODULES = ["gradjax", "gradjax.linen", "gradjax.nnx"] + ["gradjax.interop"] * bool(
    importlib.util.find_spec("torch")
)
# What users may read or call on the values that gradjax returns.
MEMBERS = {
    "TrainState": ["create", "apply_gradients", "step", "params", "opt_state", "loss_scale"],
    "LossScale": ["update", "scale", "hit_minimum"],
    "GradientStats": ["loss", "weight", "carry", "normalizers"],
    "NoiseEstimate": [
        "sqr_norm",
        "variance",
        "noise_scale",
        "progress",
        "base_batch_size",
        "gain",
        "efficiency",
    ],
    "Normalizer": ["square_avg"],
}
LOSS_SCALE = gradjax.dynamic_loss_scale(scale_window=2, keep_on_bad_loss=False)
# Settings that give a transform another kind of state.
KINDS = {
    **TRANSFORMS,
    "grouped_noise": functools.partial(TRANSFORMS["noise"], groups={"w": "kernels", "b": "biases"}),
    "keyed_spikes": functools.partial(TRANSFORMS["skip_spikes"], loss_key=None),
}


def signature(function):
    """As text for each parameter, such as "decay=0.9" or "*state"."""
    marks = {
        inspect.Parameter.KEYWORD_ONLY: "*",
        inspect.Parameter.VAR_POSITIONAL: "...",
        inspect.Parameter.VAR_KEYWORD: "**",
    }
    return [
        marks.get(p.kind, "")
        + name
        + ("" if p.default is p.empty else f"={getattr(p.default, '__name__', p.default)!r}")
        for name, p in inspect.signature(function).parameters.items()
        if name not in ("parent", "name")  # Flax adds these to every Linen module.
    ]


def api():
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, full = getattr(module, name), f"{module.__name__}.{name}"
            opaque = name in MEMBERS or name == "NormalizerStat" or inspect.ismodule(value)
            found[full] = (
                [] if opaque else signature(value.__init__ if inspect.isclass(value) else value)
            )
            for member in MEMBERS.get(name, []):
                if inspect.isroutine(getattr(value, member, None)):
                    found[f"{full}.{member}"] = signature(getattr(value, member))
                elif hasattr(value, member) or member in {
                    f.name for f in dataclasses.fields(value)
                }:
                    found[f"{full}.{member}"] = []
    found["gradjax.value_and_grad()"] = signature(gradjax.value_and_grad(print))
    found["gradjax.nnx.value_and_grad()"] = signature(gradjax.nnx.value_and_grad(print))
    found["gradjax.example_norms()"] = signature(gradjax.example_norms(print))
    found["gradjax.nnx.example_norms()"] = signature(gradjax.nnx.example_norms(print))
    found["gradjax.term_norms()"] = signature(gradjax.term_norms(print))
    found["gradjax.nnx.term_norms()"] = signature(gradjax.nnx.term_norms(print))
    return found


class State(gradjax.TrainState):
    normalizers: Any


def gradients(steps):
    """The first `steps` of one fixed run. Its third step overflows."""
    return [
        random_tree(step, {"w": (2, 3), "b": (3,)}, scale=jnp.inf if step == 2 else 1 + step)
        for step in range(steps)
    ]


def states(steps):
    """Every kind of state, after those steps."""
    params = {"w": jnp.ones((2, 3)), "b": jnp.ones(3)}
    grads = gradients(steps)
    kinds = {}
    for name, build in KINDS.items():
        tx = build()
        kinds[name], update = tx.init(params), jax.jit(tx.update)
        for step in grads:
            kinds[name] = update(step, kinds[name], params, value=1.0)[1]

    grown = 1 + jnp.float32(steps)
    layer = gradjax.nnx.GradientNormalization()
    layer.square_avg[...] = grown
    linen = gradjax.linen.GradientNormalization().init(jax.random.key(0), jnp.ones(1))[
        "normalizers"
    ]
    normalizers = {
        "plain": gradjax.init_normalizer(),
        "linen": linen,
        "nnx": nnx.to_pure_dict(nnx.state(layer)),
    }
    tx = optax.chain(gradjax.clip_by_global_norm(1.0), optax.trace(0.9))
    state = State.create(
        apply_fn=None,
        params=params,
        tx=tx,
        loss_scale=LOSS_SCALE,
        normalizers=jax.tree.map(lambda x: x + grown, normalizers),
    )
    for step in grads:
        state = jax.jit(State.apply_gradients)(state, grads=step)
    return {
        **kinds,
        "train_state": state,
        "static_loss_scale": gradjax.static_loss_scale(grown),
        "nnx_optimizer": nnx.to_pure_dict(nnx.state(nnx_optimizer(grads))),
    }


def nnx_optimizer(grads):
    model = nnx.Dict(w=nnx.Param(jnp.ones((2, 3))), b=nnx.Param(jnp.ones(3)))
    tx = optax.chain(gradjax.clip_by_global_norm(1.0), optax.adam(0.1))
    tx = gradjax.skip_nonfinite(gradjax.skip_spikes(tx, robust=False), loss_scale=LOSS_SCALE)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    update = nnx.jit(lambda optimizer, model, grads: optimizer.update(model, grads, value=1.0))
    for step in grads:
        update(optimizer, model, nnx.State(jax.tree.map(nnx.Param, step)))
    return optimizer


def metric_keys(kinds):
    """The keys of `metrics` for every kind of state, alone and inside each guard."""
    params, kinds = {"w": jnp.ones((2, 3)), "b": jnp.ones(3)}, dict(kinds)
    kinds["nnx_optimizer"] = nnx_optimizer([])
    for name, build in KINDS.items():
        if name != "skip_nonfinite":
            kinds[f"skip_nonfinite({name})"] = gradjax.skip_nonfinite(build()).init(params)
        if name != "skip_nonfinite" and "spikes" not in name:
            kinds[f"TrainState(skip_spikes({name}))"] = gradjax.TrainState.create(
                apply_fn=None, params=params, tx=gradjax.skip_spikes(build())
            )
    return {name: sorted(gradjax.metrics(state)) for name, state in kinds.items()}


def picklable(kinds):
    """A `TrainState` holds functions, which pickle refuses, so its parts stand in for it."""
    state = kinds["train_state"]
    parts = (state.guard, state.loss_scale, state.opt_state, state.normalizers)
    return jax.device_get({**kinds, "train_state": parts})
