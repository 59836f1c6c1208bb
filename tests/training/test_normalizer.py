from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import gradjax
from tests.helpers import MAPS, close, f64, finite, mesh_of, on_devices, random_tree, recorded

START = gradjax.init_normalizer()
C = random_tree(0, (8, 4))


def layer64(cotangent, average=0.0, decay=0.9):
    average = decay * average + (1 - decay) * (f64(cotangent) ** 2).sum() * np.size(cotangent)
    return f64(cotangent) / (np.sqrt(average) + 1e-8), average


def through(
    layer=gradjax.normalize_gradient, cotangent=C, normalizers=START, state=None, **options
):
    """The gradient behind `layer`, and the new normalizers."""

    def loss_fn(x, cotangent, normalizers):
        return jnp.sum(layer(x, normalizers) * cotangent, dtype=jnp.float32)

    grad_fn = gradjax.value_and_grad(loss_fn, **options)
    _, grad, stats = grad_fn(
        jnp.zeros_like(cotangent), cotangent, state=state, normalizers=normalizers
    )
    return grad, stats.normalizers


def check(result, expected, rtol=1e-5):
    close((result[0], result[1].square_avg), expected, rtol)


@pytest.mark.parametrize("case", recorded("gradient_normalization"))
@pytest.mark.parametrize("mode", [*MAPS, "replicas"])
def test_matches_the_torch_layer(case, mode):
    count = case["replicas"]
    options = {
        "decay": case["ema_decay"],
        "eps": case["eps"],
        "target_scale": case["target_scale"],
        "axis_name": None if mode == "replicas" else "data",
    }

    def loss_fn(x, batch, normalizers):
        return jnp.sum(gradjax.normalize_gradient(x[batch[0]], normalizers, **options) * batch[1])

    def step(normalizer, batch, **how):
        grad_fn = gradjax.value_and_grad(loss_fn, **how)
        _, grad, stats = grad_fn(
            jnp.zeros((count, 3, 4)),
            batch,
            state=gradjax.static_loss_scale(1024),
            normalizers=normalizer,
        )
        return stats.normalizers, (grad * count, stats.normalizers.square_avg)

    def run(batch, **how):
        return jax.lax.scan(lambda n, c: step(n, (batch[0], c), **how), START, batch[1])[1]

    places, cotangents = np.arange(count), np.float32(case["cotangent_in"])
    if mode == "replicas":
        result = run((places, cotangents), replicas=count)
    else:
        result = on_devices(mode, lambda batch: run(batch, axis_name="data"))(
            (places[:, None], cotangents.swapaxes(0, 1)[:, :, None])
        )
        result = jax.tree.map(lambda x: x[-1], result)
    close(result, (case["cotangent_out"], case["square_avg"]), 1e-4)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
@pytest.mark.parametrize("state", [None, gradjax.static_loss_scale(1024)])
def test_under_transformations_and_a_loss_scale(wrap, state):
    check(through(wrap(gradjax.normalize_gradient), state=state), layer64(C))


def test_without_decay_the_size_of_the_loss_is_gone():
    for factor in (1, 1000):
        close(
            through(lambda x, n: gradjax.normalize_gradient(x, n, decay=0), C * factor)[0],
            layer64(C, decay=0)[0],
        )


def test_an_overflow_shows_and_is_not_averaged():
    grad, new = through(
        cotangent=jnp.array([1, jnp.inf]), normalizers=gradjax.Normalizer(jnp.float32(3))
    )
    assert new.square_avg == 3
    assert not np.isfinite(grad).any()


def test_fp16_statistics_are_float32():
    cotangent = np.full((64, 64), 0.1, np.float16)
    check(
        through(cotangent=cotangent, state=gradjax.static_loss_scale(1)), layer64(cotangent), 1e-3
    )


@pytest.mark.parametrize("options", [{"microbatches": 4}, {"replicas": 2, "microbatches": 2}])
def test_microbatches_change_nothing_but_sampling(options):
    def loss_fn(w, x, normalizers):
        return jnp.mean(gradjax.normalize_gradient(w * x, normalizers) * 7)

    _, grad, stats = gradjax.value_and_grad(loss_fn, **options)(
        1.0, C, state=None, normalizers=START
    )
    cotangent, average = layer64(np.full(C.shape, 7 / C.size))
    close((grad, stats.normalizers.square_avg), ((cotangent * C).sum(), average))


def test_an_empty_replica_stays_out_of_the_average():
    def loss_fn(w, x, normalizers):
        return jnp.sum(gradjax.normalize_gradient(w, normalizers) * 3 * x / x)

    _, grad, stats = gradjax.value_and_grad(loss_fn, replicas=2, weight_fn=jnp.sum)(
        1.0, jnp.array([0.0, 5.0]), state=None, normalizers=START
    )
    check((grad, stats.normalizers), layer64(3))


def test_called_twice_or_never():
    def twice(x, n):
        return jnp.concatenate(
            [gradjax.normalize_gradient(half, n["used"]) for half in (x[:4], x[4:])]
        )

    grad, new = through(
        twice, normalizers={"used": START, "idle": gradjax.Normalizer(jnp.float32(3))}
    )
    (top, first), (bottom, second) = layer64(C[:4]), layer64(C[4:])
    check((grad, new["used"]), (np.concatenate([top, bottom]), (first + second) / 2))
    assert new["idle"].square_avg == 3


def test_scan_over_layers():
    def layers(x, stacked):
        return jax.lax.scan(
            jax.checkpoint(lambda x, n: (2 * gradjax.normalize_gradient(x, n), None)), x, stacked
        )[0]

    middle, last = layer64(2 * C, 5)
    grad, first = layer64(2 * middle, 1)
    check(
        through(layers, normalizers=gradjax.Normalizer(jnp.array([1.0, 5.0]))),
        (grad, [first, last]),
    )


def test_vmap():
    grads, averages = zip(*map(layer64, C), strict=True)
    check(
        through(jax.vmap(gradjax.normalize_gradient), normalizers=gradjax.Normalizer(jnp.zeros(8))),
        (np.stack(grads), averages),
    )
    check(
        through(jax.vmap(gradjax.normalize_gradient, (0, None))),
        (np.stack(grads), np.mean(averages)),
    )
    check(jax.vmap(lambda c: through(cotangent=c))(C), (np.stack(grads), averages))
    as_one_batch = jax.vmap(
        lambda x, n: gradjax.normalize_gradient(x, n, sharded_over="rows"),
        (0, None),
        axis_name="rows",
    )
    check(through(as_one_batch), layer64(C))


def test_an_activation_split_over_devices():
    def step(x, cotangent):
        def loss_fn(x, c, normalizers):
            return jax.lax.psum(jnp.sum(gradjax.normalize_gradient(x, normalizers) * c), "model")

        _, grad, stats = gradjax.value_and_grad(loss_fn)(
            x, cotangent, state=None, normalizers=START
        )
        return grad, stats.normalizers

    spec = P(None, "model")
    check(
        jax.jit(jax.shard_map(step, mesh=mesh_of(model=2), in_specs=spec, out_specs=(spec, P())))(
            C, C
        ),
        layer64(C),
    )


def test_misuse():
    assert (jax.jit(gradjax.normalize_gradient)(C, START) == C).all()
    with pytest.raises(ValueError, match="normalizers="):
        jax.grad(lambda x: jax.jit(gradjax.normalize_gradient)(x, START))(1.0)
    with pytest.raises(ValueError, match="normalizers="):
        through(lambda x, n: gradjax.normalize_gradient(x, START))
    with pytest.raises(ValueError, match="must not cross"):
        through(lambda x, n: jax.grad(lambda x: jnp.sum(gradjax.normalize_gradient(x, n) ** 2))(x))
    with pytest.raises(ValueError, match="no normalizer"):
        through(normalizers={"params": 1.0})
    with pytest.raises(ValueError, match="Scan or vmap"):
        through(normalizers=gradjax.Normalizer(jnp.zeros(2)))
    with pytest.raises(ValueError, match="decay must be"):
        gradjax.normalize_gradient(C, START, decay=1)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return gradjax.linen.GradientNormalization()(
            x * self.param("gain", nn.initializers.ones, ())
        ), None


class State(gradjax.TrainState):
    normalizers: Any


def test_the_linen_module_in_a_scanned_model():
    model = nn.scan(
        nn.remat(Block),
        variable_axes={"params": 0, "normalizers": 0},
        split_rngs={"params": True},
        length=2,
    )()
    variables = model.init(jax.random.key(0), C, None)
    state = State.create(
        apply_fn=None, tx=optax.adam(0.1), loss_scale=gradjax.dynamic_loss_scale(), **variables
    )

    def loss_fn(params, x, normalizers):
        return jnp.sum(model.apply({"params": params, "normalizers": normalizers}, x, None)[0] * C)

    _, grads, stats = jax.jit(gradjax.value_and_grad(loss_fn))(
        state.params, C, state=state, normalizers=state.normalizers
    )
    state = state.apply_gradients(grads=grads, normalizers=stats.normalizers)
    middle, last = layer64(C)
    start, first = layer64(middle)
    close(grads, {"gain": [(start * C).sum(), (middle * C).sum()]})
    close(state.normalizers, {"GradientNormalization_0": {"square_avg": [first, last]}})
    assert finite(model.apply({"params": state.params}, C, None))
    with pytest.raises(ValueError, match="normalizers="):
        jax.grad(lambda variables: model.apply(variables, C, None)[0].sum())(variables)


def test_a_layer_with_no_trained_parameter_before_it_keeps_its_average():
    """So it is in a critic's step. torch does not run the backward pass of such a layer at all."""

    def critic(w, samples, normalizers):
        return jnp.sum(w * gradjax.normalize_gradient(samples, normalizers))

    before = gradjax.Normalizer(jnp.float32(3))
    grad_fn = gradjax.value_and_grad(critic, microbatches=2)
    _, grad, stats = grad_fn(2.0, C, state=None, normalizers=before)
    check((grad, stats.normalizers), (f64(C).sum() / 2, 3))


def test_in_a_shard_map_inside_the_loss():
    def mapped(check_vma, **sizes):
        return jax.shard_map(
            lambda x, n: gradjax.normalize_gradient(x, n, sharded_over="data"),
            mesh=mesh_of(**sizes),
            in_specs=(P("data"), P()),
            out_specs=P("data"),
            check_vma=check_vma,
        )

    def run(layer, **options):
        return jax.jit(lambda: through(layer, **options))()

    check(run(mapped(True, data=2, model=2)), layer64(C))
    check(run(mapped(False, data=2, model=1)), layer64(C))
    with pytest.raises(ValueError, match="along 'model' sees only a share"):
        jax.eval_shape(lambda: run(mapped(False, data=2, model=2)))
    with pytest.raises(ValueError, match="cannot be averaged over replicas="):
        run(lambda x, n: mapped(True, data=2)(x[:4], n), replicas=2)
    # Each replica has half of the rows, and the average is that of their two squares.
    average = np.mean([layer64(half)[1] for half in (C[:4], C[4:])])
    result = run(lambda x, n: mapped(False, data=2)(x[:4], n), replicas=2)
    close(result[1].square_avg, average)


def test_the_norms_of_examples_and_terms_through_the_layer():
    def loss_fn(w, c, normalizers):
        return jnp.sum(gradjax.normalize_gradient(w * jnp.ones_like(c), normalizers) * c)

    w = jnp.ones(4)
    before = gradjax.Normalizer(jnp.float32(3))
    by_row = [np.linalg.norm(layer64(row, 3)[0]) for row in C]
    close(gradjax.example_norms(loss_fn)(w, C, state=None, normalizers=before)[1], np.array(by_row))

    terms = gradjax.term_norms(lambda *args, **keywords: {"fit": loss_fn(*args, **keywords)})
    figures = terms(w, C, state=None, normalizers=before)
    close(figures["term_norm/fit"], np.linalg.norm(layer64(C, 3)[0].sum(0)))

    model = nnx.Dict(w=nnx.Param(w), layer=gradjax.nnx.GradientNormalization())
    model.layer.square_avg[...] = 3.0
    norms = gradjax.nnx.example_norms(lambda m, c: jnp.sum(m.layer(m.w * jnp.ones_like(c)) * c))
    close(norms(model, C, state=None)[1], np.array(by_row))
    assert model.layer.square_avg[...] == 3
