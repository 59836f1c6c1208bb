"""The rules that every transform keeps. A new transform joins with one line in `TRANSFORMS`."""

import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from jax.sharding import PartitionSpec as P

import gradjax
from tests.helpers import close, f64, finite, identical, mesh_of, place, random_tree
from tests.transforms.catalog import WITH_MONITOR as TRANSFORMS

# Their updates are always float32.
ROUNDING = ("master_weights", "stochastic_rounding")
SHAPES = {"dense": {"kernel": (4, 8), "bias": (8,)}, "head": (8, 4)}
SPECS = {"dense": {"kernel": P("a", "b"), "bias": P()}, "head": P(None, "a")}
PARAMS = random_tree(0, SHAPES)
# The steps share a direction. In pure noise, the tracker's squared norm would cancel to nearly 0.
GRADS = [
    jax.tree.map(lambda x, scale=scale: (x + 0.85) * scale, random_tree(step, SHAPES, scale=0.5))
    for step, scale in enumerate([1, 2, 1.5, 90, 1], 1)
]


@pytest.fixture(params=TRANSFORMS)
def name(request):
    return request.param


@pytest.fixture
def tx(name):
    return TRANSFORMS[name]()


def run(tx, grads=GRADS, params=PARAMS, update=None, init=None):
    update = update or jax.jit(tx.update)
    state = (init or tx.init)(params)
    seen = []
    for step in grads:
        updates, state = update(step, state, params)
        seen.append(updates)
    return seen, state


@functools.cache
def alone(name):
    """What the transform does by itself. Its own tests hold that against outside figures."""
    return run(TRANSFORMS[name]())


def types(tree):
    return jax.tree.map(lambda x: (x.shape, x.dtype, x.weak_type), tree)


def test_every_public_transform_is_listed():
    public = [getattr(gradjax, name) for name in gradjax.__all__]
    returns = {f: getattr(f, "__annotations__", {}).get("return") for f in public}
    factories = {f for f in public if returns[f] is optax.GradientTransformationExtraArgs}
    assert factories == {build.func for build in TRANSFORMS.values()}


def test_eager_with_unknown_extra_arguments(name, tx):
    assert isinstance(tx, optax.GradientTransformationExtraArgs)
    close(
        run(tx, update=functools.partial(tx.update, unknown=object()))[0], alone(name)[0], atol=1e-7
    )


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_fixed_state_kept_dtypes_and_one_trace(name, tx, dtype):
    chex.clear_trace_counter()

    @functools.partial(jax.jit, donate_argnums=1)
    @chex.assert_max_traces(n=1)
    def update(*args):
        return tx.update(*args)

    grads, params = jax.tree.map(lambda x: jnp.asarray(x, dtype), (GRADS, PARAMS))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        seen, state = run(tx, grads, params, update)
    assert types(seen) == types(optax.tree.cast(grads, jnp.float32) if name in ROUNDING else grads)
    assert types(state) == types(tx.init(params))
    assert all(
        x.dtype == jnp.float32
        for x in jax.tree.leaves(state)
        if jnp.issubdtype(x.dtype, jnp.floating)
    )
    assert finite((seen, state))


def test_other_leaves_pass_through(name, tx):
    others = {
        "none": None,
        "int": jnp.arange(3),
        "float0": np.zeros(2, jax.dtypes.float0),
        "empty": jnp.zeros((0, 2)),
    }
    params = {**PARAMS, **others, "float0": jnp.zeros(2, int)}
    # The second call is the first on which every transform gives an update.
    (_, updates), _ = run(tx, [{**step, **others} for step in GRADS[:2]], params)
    identical({key: updates.pop(key) for key in others}, others)
    close(updates, alone(name)[0][1])
    assert run(tx, [{}], {})[0] == [{}]


def test_complex_leaves_count_by_magnitude(name, tx):
    turned = jax.tree.map(lambda x: x * np.complex64(0.6 + 0.8j), GRADS)
    seen, _ = run(tx, turned, jax.tree.map(np.complex64, PARAMS))
    close(seen, jax.tree.map(lambda x: f64(x) * (0.6 + 0.8j), alone(name)[0]))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_nonfinite_step_leaves_no_trace(name, tx, bad):
    poisoned = {**GRADS[0], "head": np.full((8, 4), bad, np.float32)}
    seen, state = run(tx, [poisoned, *GRADS[:2], poisoned, *GRADS[2:]])
    identical([*seen[1:3], *seen[4:]], alone(name)[0])
    assert finite(state)
    if name.startswith("skip") or name in ("accumulate", "adaptive_batch", "monitor"):
        assert not any(x.any() for x in jax.tree.leaves(seen[3]))
    elif name != "value":
        assert not np.isfinite(seen[3]["head"]).any()


@pytest.mark.parametrize("wrapper", ["chain", "masked", "partition", "MultiSteps", "guard"])
def test_inside_optax_wrappers(name, tx, wrapper):
    if (name, wrapper) in [("monitor", "guard"), ("skip_nonfinite", "guard")]:
        pytest.skip("That is an error, which has a test of its own.")
    params, grads = {"in": PARAMS}, [{"in": step} for step in GRADS]
    if wrapper in ("masked", "partition"):
        params, grads = (
            {**params, "out": np.float32(1)},
            [{**g, "out": np.float32(1e6)} for g in grads],
        )
    wrapped = {
        "chain": lambda: optax.chain(optax.identity(), tx),
        "masked": lambda: optax.masked(tx, {"in": True, "out": False}),
        "partition": lambda: optax.partition(
            {"in": tx, "out": optax.identity()}, {"in": "in", "out": "out"}
        ),
        "MultiSteps": lambda: optax.MultiSteps(tx, 1),
        "guard": lambda: gradjax.skip_nonfinite(tx),
    }[wrapper]()
    close([step["in"] for step in run(wrapped, grads, params)[0]], alone(name)[0])


def test_under_inject_hyperparams(name):
    build = TRANSFORMS[name]
    static_args = "every" if name == "monitor" else ()
    tx = optax.inject_hyperparams(build.func, static_args)(*build.args, **build.keywords)
    # Its float32 hyperparameters differ from Python's in the last place.
    close(run(tx)[0], alone(name)[0], 1e-4)


def module_of(tree):
    if isinstance(tree, dict):
        return nnx.Dict({key: module_of(value) for key, value in tree.items()})
    return nnx.Param(jnp.asarray(tree))


def test_in_an_nnx_optimizer(name, tx):
    model = module_of(PARAMS)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    update = nnx.jit(lambda optimizer, model, grads: optimizer.update(nnx.clone(model), grads))
    for grads, expected in zip(GRADS, alone(name)[0], strict=True):
        boxed = nnx.state(module_of(grads))
        close(nnx.to_pure_dict(update(optimizer, model, boxed)), expected)
    close(gradjax.metrics(optimizer), gradjax.metrics(alone(name)[1]))


@pytest.mark.parametrize("mode", ["auto", "explicit", "shard_map", "unchecked"])
def test_sharded_like_one_device(name, mode):
    mesh = mesh_of(mode == "explicit", a=2, b=2)
    is_elementwise = name in ("value", "rate_factor", *ROUNDING)
    needs_specs = (mode == "unchecked" or name == "adaptive") and not is_elementwise
    layout = {"sharded_over": SPECS} if needs_specs else {}
    if name == "monitor":
        tx = gradjax.monitor(TRANSFORMS["skip_nonfinite"](**layout), every=2)
    else:
        tx = TRANSFORMS[name](**layout)
    init = tx.init
    update = tx.update
    if mode in ("shard_map", "unchecked"):
        state_specs = optax.tree.map_params(
            tx,
            lambda leaf, spec: None if leaf is None else spec,
            tx.init(PARAMS),
            SPECS,
            transform_non_params=lambda _: P(),
            is_leaf=lambda node: node is None and name == "master_weights",
        )

        def init(params):
            """A state that starts on the mesh spares the second step a compilation."""
            return place(tx.init(params), mesh, state_specs)

        update = jax.shard_map(
            update,
            mesh=mesh,
            in_specs=(SPECS, state_specs, SPECS),
            out_specs=(SPECS, state_specs),
            check_vma=mode == "shard_map",
        )
    grads = [place(step, mesh, SPECS) for step in GRADS]
    seen, state = run(tx, grads, place(PARAMS, mesh, SPECS), jax.jit(update), init)
    close((seen, state), alone(name), atol=1e-6)


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_lowers_for_accelerators(name, tx, platform):
    if name == "monitor":
        pytest.skip("JAX exports no program that calls the host.")
    with jax.enable_x64():
        exported = jax.export.export(jax.jit(tx.update), platforms=[platform])(
            GRADS[0], tx.init(PARAMS), PARAMS
        )
    text = exported.mlir_module()
    assert "callback" not in text
    assert "dot_general" not in text
    assert not re.search(r"stablehlo\.(reduce|add|multiply|divide|sqrt)\b.*f64>", text)


def test_a_restored_state_reads_as_the_live_one(name, tx):
    live = alone(name)[1]
    if name not in ("monitor", "skip_nonfinite"):
        live = gradjax.skip_nonfinite(tx).init(PARAMS)._replace(inner_state=live)
    restored = serialization.msgpack_restore(serialization.to_bytes(live))
    expected = gradjax.metrics(live)
    if name in ("p_norm", "moe"):
        # These save the fields of a plain clip, whose norm would repeat the guard's.
        del expected["0/grad_norm"]
    chex.assert_trees_all_equal(gradjax.metrics(restored), expected)
    assert gradjax.explain(restored) == gradjax.explain(live)


def test_state_round_trips_and_leaves_optax_its_names(name, tx):
    state = alone(name)[1]
    identical(serialization.from_bytes(tx.init(PARAMS), serialization.to_bytes(state)), state)
    assert optax.tree.get(optax.chain(tx, optax.adam(1.0)).init(PARAMS), "count") == 0
    for field in set(getattr(state, "_fields", ())) - {
        "inner_state",
        "loss_scale",
        "remainders",
        "noise_previous",
    }:
        assert optax.tree.get(state, field) is not None


@pytest.mark.parametrize("bad", [-1, np.nan, jnp.array(-1.0), "1", optax.constant_schedule(1.0)])
def test_bad_numbers_are_refused_by_name(name, bad):
    build = TRANSFORMS[name]
    for argument in [key for key, value in build.keywords.items() if type(value) in (int, float)]:
        if argument == "every" and callable(bad):
            continue  # It takes a schedule.
        with pytest.raises(ValueError, match=f"{argument} must be .*, got"):
            build(**{argument: bad})
