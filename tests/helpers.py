"""What the tests share. Expected values are float64 NumPy."""

import contextlib
import json
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from jax.extend import core
from jax.sharding import AxisType, PartitionSpec

ROOT = Path(__file__).parent.parent
_PATH = jax.make_user_context("default")


def recorded(name):
    return json.loads((ROOT / "tests" / "recorded" / f"{name}.json").read_text())


def f64(x):
    x = np.asarray(x)
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def norm64(tree, order=2):
    return np.linalg.norm(np.concatenate([f64(x).ravel() for x in jax.tree.leaves(tree)]), order)


def close(actual, expected, rtol=1e-5, atol=0.0):
    """Compares trees. A list stands for an array where `actual` has an array."""
    jax.tree.map(
        lambda a, e: np.testing.assert_allclose(f64(a), f64(e), rtol, atol, equal_nan=False),
        actual,
        expected,
    )


def identical(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, e = np.asarray(a), np.asarray(e)
        assert (a.dtype, a.shape, a.tobytes()) == (e.dtype, e.shape, e.tobytes())


def finite(tree):
    return all(np.isfinite(f64(x)).all() for x in jax.tree.leaves(tree))


def once(tx, grads, params=None, **extra_args):
    """The updates and the state after one step from the start."""
    return tx.update(grads, tx.init(grads if params is None else params), params, **extra_args)


def random_tree(seed, shapes, dtype=np.float32, scale=1.0):
    rng = np.random.default_rng(seed)
    return jax.tree.map(
        lambda shape: np.asarray(rng.normal(0, scale, shape)).astype(dtype),
        shapes,
        is_leaf=lambda x: type(x) is tuple,
    )


def mesh_of(explicit=False, **sizes):
    kind = AxisType.Explicit if explicit else AxisType.Auto
    devices = jax.devices("cpu")[: int(np.prod(list(sizes.values())))]
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (kind,) * len(sizes), devices=devices)


def place(tree, mesh, specs):
    return jax.device_put(tree, jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs))


@contextlib.contextmanager
def gpu_path():
    """What is traced inside takes the arrangements for a GPU, on whatever device is here."""

    # A new value of any user context keeps jit from reusing the traces of the other path.
    def on_gpu(*operands, default, **platforms):
        return platforms.get("cuda", default)(*operands)

    with _PATH("gpu"), mock.patch("jax.lax.platform_dependent", on_gpu):
        yield


MAPS = ["shard_map", "unchecked", "pmap", "vmap"]


def on_devices(mode, function):
    """`pmap` over the axis "data", by each means that JAX has."""
    if mode == "pmap":
        return jax.pmap(function, "data", backend="cpu")
    if mode == "vmap":
        return jax.jit(jax.vmap(function, axis_name="data"))

    def local(*args):
        result = function(*jax.tree.map(lambda x: x[0], args))
        return jax.tree.map(lambda x: x[None], result)

    def run(*args):
        mesh, spec = mesh_of(data=len(jax.tree.leaves(args)[0])), PartitionSpec("data")
        return jax.shard_map(
            local, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=mode == "shard_map"
        )(*args)

    return jax.jit(run)


def reads_of_a_clean_step(function, *args):
    """How many measurements of gradients the program holds, without that of an overflow."""

    def count(jaxpr):
        names = [equation.params.get("name") for equation in jaxpr.eqns]
        if jaxpr.eqns and jaxpr.eqns[-1].primitive.name == "optimization_barrier":
            return 0  # This branch gives the flags of the leaves that overflowed.
        own = names.count("sum_of_squares")
        return own + sum(map(count, core.subjaxprs(jaxpr)))

    return count(jax.make_jaxpr(function)(*args).jaxpr)


def agc64(grad, weight, over, clipping=0.5, eps=1e-3):
    grad_norm, weight_norm = (
        np.sqrt((f64(x) ** 2).sum(over, keepdims=True)) for x in (grad, weight)
    )
    return f64(grad) * np.minimum(
        1, clipping * np.maximum(weight_norm, eps) / np.maximum(grad_norm, 1e-300)
    )


def noise64(samples, weights):
    """The squared norm of the true gradient and the variance, as one batch estimates them."""
    samples, weights = f64(samples).reshape(len(samples), -1), f64(weights)
    mean = np.average(samples, 0, weights)
    excess = np.average(((samples - mean) ** 2).sum(1), weights=weights) / ((weights > 0).sum() - 1)
    return (mean**2).sum() - excess, excess * weights.sum()
