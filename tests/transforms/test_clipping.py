import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import gradjax
from tests.helpers import MAPS, close, f64, finite, identical, on_devices, once, recorded

CLIP = gradjax.clip_by_global_norm(1.0)
THRESHOLDED = [gradjax.clip_by_global_norm, gradjax.clip_by_value, gradjax.adaptive_grad_clip]


@pytest.mark.parametrize("case", recorded("clipping"))
def test_matches_composer(case):
    tx = {
        "norm": lambda t: gradjax.clip_by_global_norm(t, eps=1e-6),
        "inf_norm": lambda t: gradjax.clip_by_global_norm(t, ord=math.inf, eps=1e-6),
        "value": gradjax.clip_by_value,
        "adaptive": lambda t: gradjax.adaptive_grad_clip(t, eps=0, layout="torch"),
    }[case["clipping_type"]](case["threshold"])
    grads, params = ([jnp.array(x) for x in case[key]] for key in ("grads", "params"))
    close(once(tx, grads, params)[0], case["after"])


@pytest.mark.parametrize(
    ("dtype", "unit"), [("float16", 100), ("float32", 1e20), ("float32", 6e37)]
)
def test_large_gradients(dtype, unit):
    updates, state = jax.jit(lambda g: once(CLIP, g))(jnp.array([3 * unit, 4 * unit], dtype))
    assert updates.dtype == dtype
    close(updates, np.array([0.6, 0.8], dtype))
    close(gradjax.metrics(state)["grad_norm"], 5 * unit)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float8_e4m3fn"])
@pytest.mark.parametrize("limit", [2.0, 1e30, math.inf])
def test_a_traced_value_limit_at_the_ends_of_each_range(dtype, limit):
    largest = float(jnp.finfo(dtype).max)
    grads = np.array([-np.inf, -largest, 1, largest, np.inf, np.nan]).astype(jnp.dtype(dtype))
    bound = limit if math.isinf(limit) else min(limit, largest)
    updates = jax.jit(lambda limit: once(gradjax.clip_by_value(limit), grads)[0])(limit)
    expected = np.clip(grads.astype(np.float64), -bound, bound).astype(grads.dtype)
    np.testing.assert_array_equal(f64(updates), f64(expected))


def test_many_small_fp16_values():
    grads = jnp.full(1_000_000, 1e-4, jnp.float16)
    updates, state = once(gradjax.clip_by_global_norm(0.01), grads)
    close(gradjax.metrics(state)["grad_norm"], 1000 * f64(np.float16(1e-4)))
    assert (updates == np.float16(1e-5)).all()


def test_a_factor_too_small_for_fp16():
    updates, _ = once(CLIP, [jnp.array([100], jnp.float16), jnp.array([1e5])])
    identical(updates[0], np.array([0.001], np.float16))


@pytest.mark.parametrize("factory", THRESHOLDED)
def test_float32_and_scheduled_thresholds_keep_bf16(factory):
    grads, params = jnp.array([8], jnp.bfloat16), jnp.ones(1)
    for tx in [
        factory(jnp.float32(0.5)),
        optax.inject_hyperparams(factory)(optax.linear_schedule(0.5, 1, 9)),
    ]:
        identical(
            jax.jit(tx.update)(grads, tx.init(params), params)[0], jnp.array([0.5], jnp.bfloat16)
        )


@pytest.mark.parametrize("factory", THRESHOLDED)
def test_a_threshold_of_zero(factory):
    with pytest.raises(ValueError, match=r"above 0, got 0.*math\.inf"):
        factory(0)
    clip = jax.jit(lambda threshold, grads: once(factory(threshold), grads, grads)[0])
    assert not clip(0.0, jnp.zeros(2)).any()
    assert not clip(0.0, jnp.ones(2)).any()


@pytest.mark.parametrize("factory", THRESHOLDED)
@pytest.mark.parametrize("threshold", [1.0, math.inf])
def test_derivatives_are_finite(factory, threshold):
    gradient = jax.jit(jax.grad(lambda g, w: once(factory(threshold), g, w)[0].sum(), (0, 1)))
    close(gradient(jnp.zeros((2, 2)), jnp.zeros((2, 2))), (np.ones((2, 2)), np.zeros((2, 2))))
    assert finite(gradient(jnp.full((2, 2), 1e25), jnp.ones((2, 2))))


def test_no_limit_only_measures():
    grads = jnp.array([3e30, 4e30])
    updates, state = once(gradjax.clip_by_global_norm(math.inf), grads)
    identical(updates, grads)
    close(gradjax.metrics(state), {"grad_norm": 5e30, "clip_factor": 1})


def test_aggregate_norm_fn():
    tx = gradjax.clip_by_global_norm(1.0, aggregate_norm_fn=lambda norm: 2 * norm)
    close(once(gradjax.skip_nonfinite(tx), jnp.array([3.0, 4.0]))[0], [0.3, 0.4])


def test_one_norm_over_the_trained_groups():
    tx = optax.chain(
        gradjax.clip_by_global_norm(1.0, weights={"a": 1, "b": 1, "frozen": 0}),
        optax.partition(
            {"a": optax.sgd(1.0), "b": optax.sgd(2.0), "frozen": optax.set_to_zero()},
            {name: name for name in ("a", "b", "frozen")},
        ),
    )
    grads = {"a": jnp.array(3.0), "b": jnp.array(4.0), "frozen": jnp.array(100.0)}
    close(once(gradjax.skip_nonfinite(tx), grads)[0], {"a": -0.6, "b": -1.6, "frozen": 0})


@pytest.mark.parametrize("mode", MAPS)
@pytest.mark.parametrize("case", recorded("sparse_clip"))
def test_matches_torchscale(case, mode):
    leaves, max_norm = case["leaves"], case["max_norm"] or math.inf
    kinds = [leaf["kind"] for leaf in leaves]
    tx = gradjax.clip_by_moe_norm(
        max_norm, kinds, num_experts=case["moe_expert_count"], axis_name="data"
    )
    updates, state = on_devices(mode, lambda grads: once(tx, grads))(
        [np.float32(leaf["grad"]) for leaf in leaves]
    )
    close(gradjax.metrics(state)["grad_norm"], case["total_norm"])
    factor = min(1, max_norm / (case["total_norm"] + 1e-6))
    # The recorded experts are unclipped, which is torchscale's bug.
    close(updates, [f64(x["after"]) * (factor if x["kind"] == "expert" else 1) for x in leaves])


def test_moe_labels_must_fit():
    grads = {"a": jnp.ones(2), "b": jnp.ones(2)}
    with pytest.raises(ValueError, match="kinds for 'b' must be one of"):
        gradjax.clip_by_moe_norm(1.0, {"a": "dense", "b": "experts"}, num_experts=2)
    with pytest.raises(ValueError, match="kinds has no entry for the leaf 'b'"):
        once(gradjax.clip_by_moe_norm(1.0, {"a": "dense"}, num_experts=2), grads)
    with pytest.raises(ValueError, match="axis 'typo'"):
        once(gradjax.clip_by_moe_norm(1.0, "dense", num_experts=2, axis_name="typo"), grads)


def test_specs_and_labels_of_the_whole_tree_serve_under_masked():
    specs, kinds = {"a": P(), "b": {"c": P()}}, {"a": "dense", "b": {"c": "expert"}}
    tx = optax.masked(
        gradjax.clip_by_moe_norm(1.0, kinds, num_experts=2, sharded_over=specs),
        {"a": True, "b": False},
    )
    close(once(tx, {"a": jnp.array(5.0), "b": {"c": jnp.array(7.0)}})[0], {"a": 1, "b": {"c": 7}})


@pytest.mark.parametrize("factor", [1.0, 0.75, 0.3])
def test_every_bfloat16_is_scaled_and_rounded_as_in_numpy(factor):
    values = np.arange(2**16, dtype=np.uint16).view(jnp.bfloat16)
    with np.errstate(invalid="ignore"):
        # XLA flushes the values below the smallest normal float.
        values = values[~(abs(values.astype(np.float32)) < 1e-36)]
        expected = (values.astype(np.float32) * np.float32(factor)).astype(jnp.bfloat16)
    tx = gradjax.clip_by_global_norm(factor, weights={"norm": 1, "values": 0})
    updates, _ = once(tx, {"norm": jnp.ones(1), "values": values})
    np.testing.assert_array_equal(np.float32(updates["values"]), np.float32(expected))


def test_a_bfloat16_clip_has_a_derivative():
    def first(grads):
        return once(CLIP, grads)[0][0].astype(jnp.float32)

    close(jax.grad(first)(jnp.array([3, 4], jnp.bfloat16)), [16 / 125, -12 / 125], 2e-2)
