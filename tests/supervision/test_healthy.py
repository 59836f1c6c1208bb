"""Runs whose loss rises, or whose spikes are frequent, although nothing is wrong with them."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradjax
from tests.helpers import identical

CALLS = 600
ROWS = 16


class Net(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, x):
        x = nn.Dense(16)(x.reshape(len(x), 4, -1))
        x += nn.MultiHeadAttention(2)(nn.LayerNorm()(x))
        return nn.Dense(self.outputs)(nn.tanh(x).reshape(len(x), -1))


def new_state(outputs, rate, seed=0):
    net = Net(outputs)
    tx = optax.chain(gradjax.clip_by_global_norm(1.0), optax.adam(rate), gradjax.rate_factor())
    params = net.init(jax.random.key(seed), jnp.zeros((1, 4)))
    return gradjax.TrainState.create(apply_fn=net.apply, params=params, tx=gradjax.skip_spikes(tx))


def descend(state, loss_fn, batch):
    loss, grads, stats = gradjax.value_and_grad(loss_fn)(state.params, batch, state=state)
    return state.apply_gradients(grads=grads, stats=stats, extra_args={"value": loss}), loss


def regression(rate, difficulty):
    def loss_fn(params, batch):
        return jnp.mean((Net(1).apply(params, batch[0])[:, 0] - batch[1]) ** 2)

    def batch_at(call, rng):
        x = rng.normal(size=(ROWS, 4))
        return x, x[:, 0] + 0.05 * difficulty(call) * rng.normal(size=ROWS)

    return new_state(1, rate), lambda state, batch: descend(state, loss_fn, batch), batch_at


def warm_restart():
    cycle = {"init_value": 3e-2, "peak_value": 3e-2, "warmup_steps": 1, "decay_steps": 420}
    return regression(optax.sgdr_schedule([cycle, cycle]), lambda call: 1)


def curriculum():
    return regression(3e-3, lambda call: 1 + 100 * (call / CALLS) ** 4)


def sparse_rewards():
    def loss_fn(params, batch):
        return -jnp.mean(batch[1] * nn.log_softmax(Net(4).apply(params, batch[0]))[:, 0])

    def batch_at(call, rng):
        has_reward = (call > 300) * (rng.random(ROWS) < 0.003)
        return rng.normal(size=(ROWS, 4)), has_reward + 1e-3 * rng.normal(size=ROWS)

    return new_state(4, 1e-4), lambda state, batch: descend(state, loss_fn, batch), batch_at


def gan():
    def step(states, batch):
        def scores(critic, generator):
            return Net(1).apply(critic, Net(4).apply(generator, batch[0]))

        def critic_loss(params, real):
            fake = scores(params, states["generator"].params)
            return jnp.mean(nn.softplus(fake) + nn.softplus(-Net(1).apply(params, real)))

        def generator_loss(params, _):
            return jnp.mean(nn.softplus(-scores(critic.params, params)))

        critic, _ = descend(states["critic"], critic_loss, batch[1])
        generator, loss = descend(states["generator"], generator_loss, batch[0])
        return {"critic": critic, "generator": generator}, loss

    def batch_at(call, rng):
        return rng.normal(size=(ROWS, 4)), 3 + rng.normal(size=(ROWS, 4))

    return {"critic": new_state(1, 3e-3), "generator": new_state(4, 3e-5, seed=1)}, step, batch_at


@pytest.mark.parametrize("run", [warm_restart, curriculum, sparse_rewards, gan])
def test_what_a_history_cannot_tell_from_trouble_is_only_logged(run, caplog):
    def train(step):
        state = start
        rng = np.random.default_rng(0)
        for call in range(CALLS):
            state, _ = step(state, batch_at(call, rng))
        return state

    def probe(state, batch):
        state = state["critic"] if run is gan else state
        return stats(state.params, batch[0], state=state)

    start, step, batch_at = run()
    apply_fn = (start["critic"] if run is gan else start).apply_fn
    stats = gradjax.activation_stats(lambda params, x: apply_fn(params, x).mean(), backward=False)
    step = jax.jit(step)
    identical(train(gradjax.supervise(step, probe, every=5)), train(step))
    assert "began to rise" in caplog.text or "have been frequent" in caplog.text
    assert "went back" not in caplog.text
