import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from autoclip.torch import QuantileClip
from zclip import ZClip

import gradjax
from gradjax.interop import assert_parity, loss_scale_from_torch
from tests.helpers import close, on_devices, once, random_tree
from tests.interop import gloo_worker, references
from tests.processes import free_port, run_together


def random_module(seed, dtype=torch.float32):
    rng = np.random.default_rng(seed)
    shapes = [tuple(rng.integers(1, 7, rng.integers(0, 4)).tolist()) for _ in range(4)]
    return torch.nn.ParameterList(torch.tensor(x).to(dtype) for x in random_tree(seed, shapes))


@pytest.fixture(
    params=list(enumerate([torch.float32, torch.float32, torch.bfloat16, torch.float16])), ids=str
)
def module(request):
    return random_module(*request.param)


@pytest.mark.parametrize("order", [1, 2, math.inf])
def test_clip_grad_norm(module, order):
    tx = gradjax.clip_by_global_norm(0.5, ord=order, eps=1e-6)
    assert_parity(
        tx, lambda m: torch.nn.utils.clip_grad_norm_(m.parameters(), 0.5, order), module, steps=30
    )


def test_clip_grad_value(module):
    assert_parity(
        gradjax.clip_by_value(0.1),
        lambda m: torch.nn.utils.clip_grad_value_(m.parameters(), 0.1),
        module,
        steps=30,
        rtol=0,
    )


def test_adaptive_clip(module):
    tx = gradjax.adaptive_grad_clip(0.05, layout="torch")
    assert_parity(
        tx, lambda m: references.adaptive_clip(m.parameters(), 0.05, 1e-3), module, steps=30
    )


def test_sparse_clip(module):
    kinds = ["dense", "expert", "sharded", "base_expert"]

    def clip(module):
        factor = min(
            1, 0.5 / (references.sparse_norm([p.grad for p in module], kinds, 8).item() + 1e-6)
        )
        for param in module:
            param.grad.copy_(param.grad.double() * factor)

    assert_parity(
        gradjax.clip_by_moe_norm(0.5, dict(enumerate(kinds)), num_experts=8), clip, module, steps=30
    )


def spiky(module):
    rng = np.random.default_rng(0)
    for step in range(200):
        scale = 0.05 * (30 if rng.random() < 0.08 else 1) * 0.99**step
        yield {
            name: np.asarray(rng.normal(0, scale, p.shape)) for name, p in module.named_parameters()
        }


@pytest.mark.parametrize("max_norm", [1.0, None])
def test_zclip(max_norm):
    module = random_module(0)
    assert_parity(
        gradjax.clip_by_zscore(max_norm=max_norm),
        ZClip(max_grad_norm=max_norm).step,
        module,
        grads=spiky(module),
        rtol=1e-3,
    )


@pytest.mark.parametrize("window", [1000, 16])
def test_autoclip(window):
    module = random_module(0)
    clipper = QuantileClip(module.parameters(), 0.9, window, global_threshold=True)
    assert_parity(
        gradjax.clip_by_quantile(0.9, window),
        lambda _: clipper.step(),
        module,
        grads=spiky(module),
        rtol=1e-3,
    )


@pytest.mark.parametrize("backoff", [0.5, 0.125])
def test_grad_scaler_taken_over_in_mid_training(backoff):
    scaler, param = (
        torch.amp.GradScaler("cpu", 2.0**22, 4.0, backoff, 5),
        torch.ones((), requires_grad=True),
    )
    optimizer, loss_scale = torch.optim.SGD([param], 0.0), None
    for step, overflow in enumerate(np.random.default_rng(0).random(120) < 0.1):
        optimizer.zero_grad()
        scaler.scale(param * (math.inf if overflow else 1e-9)).backward()
        scaler.step(optimizer)
        scaler.update()
        if loss_scale is not None:
            loss_scale = loss_scale.update(not overflow)
            assert loss_scale.scale == scaler.get_scale()
        elif step > 20 and scaler.state_dict()["_growth_tracker"] == 3:
            loss_scale = loss_scale_from_torch(scaler.state_dict())
    assert not loss_scale.hit_minimum


def test_other_scaler_state_dicts():
    assert (
        loss_scale_from_torch(torch.amp.GradScaler("cpu", enabled=False).state_dict())
        .update(False)
        .scale
        == 1
    )
    with pytest.raises(ValueError, match=r"scaler\.state_dict\(\)"):
        loss_scale_from_torch({"model": {}})


@pytest.mark.parametrize(
    ("dtype", "rtol"), [("float32", 1e-5), ("bfloat16", 2**-7), ("float16", 2**-10)]
)
def test_normalizer(dtype, rtol):
    def loss_fn(x, c, normalizers):
        return jnp.sum(gradjax.normalize_gradient(x, normalizers, decay=0.8, target_scale=99.0) * c)

    normalizer, average = gradjax.init_normalizer(), torch.zeros((), dtype=torch.double)
    grad_fn = jax.jit(gradjax.value_and_grad(loss_fn))
    unscaled = gradjax.static_loss_scale(1)
    for step in range(20):
        cotangent = jnp.asarray(random_tree(step, (1, 5, 3), scale=1 + step), dtype)
        _, grad, stats = grad_fn(cotangent, cotangent, state=unscaled, normalizers=normalizer)
        x, normalizer = gradjax.interop.to_torch(cotangent).requires_grad_(), stats.normalizers
        references.Normalize.apply(x, average, 0.8, 1e-8, 99.0).backward(x.detach())
        close(grad, x.grad.double(), rtol)
        close(normalizer.square_avg, average)


@pytest.mark.parametrize("count", [1, 5])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_noise_scale(count, dtype):
    tx, tracker, w = (
        gradjax.track_noise_scale(0.9, consecutive=True),
        references.NoiseScale(0.9),
        jnp.zeros(30, dtype),
    )

    @jax.jit
    def step(state, samples):
        _, grads, stats = gradjax.value_and_grad(lambda w, x: jnp.sum(w * x), microbatches=count)(
            w, samples, state=None
        )
        return tx.update(grads, state, stats=stats)[1]

    state = tx.init(w)
    for seed in range(30):
        samples = jnp.asarray(random_tree(seed, (count, 30)) + 1, dtype)
        state = step(state, samples)
        tracker.update(gradjax.interop.to_torch(samples))
    estimate = gradjax.noise_estimate(state)
    close(jnp.stack([estimate.sqr_norm, estimate.variance]), tracker.read())


def test_torch_distributed(tmp_path):
    port = free_port()
    run_together(*(["-m", gloo_worker.__name__, port, rank, tmp_path] for rank in range(2)))
    theirs = jax.tree.map(
        lambda *x: np.stack(x), *(torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    )

    def ours(x, local):
        _, grads, _ = gradjax.value_and_grad(
            lambda w, x: jnp.mean(jnp.tanh(x @ w.T) ** 2), axis_name="data"
        )(theirs["weight"][0], x, state=None)
        clip = gradjax.clip_by_moe_norm(1.0, gloo_worker.KINDS, num_experts=4, axis_name="data")
        return (
            grads,
            gradjax.all_reduce(local, "data"),
            gradjax.metrics(once(clip, local)[1])["grad_norm"],
        )

    close(
        on_devices("shard_map", ours)(theirs["x"], theirs["local"]),
        (theirs["ddp"], theirs["mean"], theirs["norm"]),
    )
