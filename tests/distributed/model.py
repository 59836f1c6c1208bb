"""One small training run, laid out over devices in every way that JAX offers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec as P

import gradjax
from tests.helpers import mesh_of, noise64, place, random_tree

STEPS, OVERFLOW_STEP, BATCH = 20, 7, 32
# name: (mesh, the first layer's spec, how to map)
MODES = {
    "pmap": ({"data": 4}, P(), "pmap"),
    "pmap-fsdp": ({"data": 4}, P("data"), "pmap"),
    "shard_map": ({"data": 4}, P(), "checked"),
    "shard_map-fsdp": ({"data": 4}, P("data"), "checked"),
    "shard_map-hybrid": ({"copy": 2, "data": 2}, P("data"), "checked"),
    "unchecked": ({"data": 4}, P(), "unchecked"),
    "unchecked-fsdp": ({"data": 4}, P("data"), "unchecked"),
    "partly-manual": ({"data": 2, "model": 2}, P(None, "model"), "checked"),
    "partly-manual-explicit": ({"data": 2, "model": 2}, P(None, "model"), "checked"),
    "auto": ({"data": 4}, P(), "jit"),
    "auto-fsdp": ({"data": 4}, P("data"), "jit"),
    "explicit": ({"data": 4}, P(), "jit"),
    "explicit-fsdp": ({"data": 4}, P("data"), "jit"),
    "explicit-fsdp-replicas": ({"data": 4}, P("data"), "jit"),
}


def initial_params(extra_leaves=0):
    return random_tree(
        0, {"first": (8, 12), "last": (12,), "shifts": [(12,)] * extra_leaves}, scale=0.5
    )


def batches():
    """Rows have unequal weights. One step has an inf on the last device, and one has padding."""
    for step in range(STEPS):
        x = random_tree(step, (BATCH, 8))
        y, weights = np.sin(x[:, 0]), np.float32(1 + np.arange(BATCH) % 5)
        if step == OVERFLOW_STEP:
            y[-1] = np.inf
        if step == 11:
            weights[: BATCH // 2] = 0
        yield x, y, weights


def loss_fn(params, batch, weighted=True):
    x, y, weights = batch
    hidden = jnp.tanh(x @ params["first"] + sum(params["shifts"]))
    return jnp.average(
        (jnp.sum(hidden * params["last"], -1) - y) ** 2, weights=weights if weighted else None
    )


@functools.cache
def _plain_run():
    tx = optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(0.01))

    @jax.jit
    def step(params, state, batch):
        updates, state = tx.update(jax.grad(loss_fn)(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    params = initial_params()
    state = tx.init(params)
    steps = []
    for index, batch in enumerate(batches()):
        if index != OVERFLOW_STEP:
            steps.append((params, batch))
            params, state = step(params, state, batch)
    return params, steps


def reference():
    """The parameters after the same run on one device, in plain optax."""
    return _plain_run()[0]


@functools.cache
def reference_noise_scale(devices, pooled):
    """The run's last noise scale in float64, from the gradient of each device's two microbatches.

    The first layer is `pooled` over that many devices, which then give one sample together.
    """
    grad_fn = jax.jit(jax.grad(loss_fn))
    averages = np.zeros(2)
    for params, batch in _plain_run()[1]:
        rows = np.arange(BATCH).reshape(devices, -1, 2).swapaxes(1, 2)
        estimates = np.zeros(2)
        counts = []
        for name, together in (("first", pooled), ("last", 1)):
            pools = rows.reshape(-1, together, *rows.shape[1:]).swapaxes(1, 2)
            chosen = [c for c in pools.reshape(2 * len(pools), -1) if batch[2][c].any()]
            samples = [
                grad_fn(params, jax.tree.map(lambda x, c=c: x[c], batch))[name] for c in chosen
            ]
            estimates += noise64(samples, [batch[2][c].sum() for c in chosen])
            counts.append(len(chosen))
        kept = 0.999 ** min(counts)
        averages = kept * averages + (1 - kept) * estimates
    return averages[1] / averages[0]


class Run:
    def __init__(self, mode, microbatches=2, extra_leaves=0, weighted=True, track=True):
        sizes, first, self.how = MODES[mode]
        self.mesh = mesh_of("explicit" in mode, **sizes)
        self.axes = tuple(axis for axis in sizes if axis != "model")
        self.fsdp, params = first == P("data"), initial_params(extra_leaves)
        specs = {"first": first, "last": P(), "shifts": [P()] * extra_leaves}
        tracker = gradjax.track_noise_scale() if track else optax.identity()
        state = gradjax.TrainState.create(
            apply_fn=None,
            params=params,
            tx=optax.chain(tracker, gradjax.clip_by_global_norm(0.5), optax.adamw(0.01)),
            loss_scale=gradjax.dynamic_loss_scale(scale_window=5),
            sharded_over=specs if self.how in ("pmap", "unchecked") else None,
        )
        self.options = {
            "microbatches": microbatches,
            "weight_fn": (lambda batch: batch[2].sum()) if weighted else None,
        }
        if self.how != "jit":
            self.options["axis_name"] = self.axes
        elif not self.fsdp or "replicas" in mode:
            self.options["replicas"] = 4

        self.sampling = {"devices": 4, "pooled": 1}
        if self.how != "jit":
            devices = int(np.prod([sizes[axis] for axis in self.axes]))
            self.sampling = {"devices": devices, "pooled": sizes["data"] if self.fsdp else 1}
        elif "replicas" not in self.options:
            self.sampling["devices"] = 1

        self.specs = jax.tree.map(lambda x: first if x.shape == (8, 12) else P(), state)
        if self.how == "pmap":
            self.state = jax.tree.map(
                lambda x, spec: _per_device(x if spec else np.stack([x] * 4), spec),
                state,
                self.specs,
            )
            self.step = jax.pmap(self._step, "data", backend="cpu")
            return
        self.state, step = place(jax.device_get(state), self.mesh, self.specs), self._step
        if self.how != "jit":
            manual = self.specs if self.fsdp else P()
            step = jax.shard_map(
                step,
                mesh=self.mesh,
                in_specs=(manual, P(self.axes)),
                out_specs=manual,
                axis_names=set(self.axes),
                check_vma=self.how == "checked",
            )
        self.step = jax.jit(step, out_shardings=jax.tree.map(lambda x: x.sharding, self.state))

    def _loss(self, params, batch):
        if self.fsdp and self.how != "jit":
            params = {**params, "first": jax.lax.all_gather(params["first"], "data", tiled=True)}
        return loss_fn(params, batch, weighted=self.options["weight_fn"] is not None)

    def _step(self, state, batch):
        _, grads, stats = gradjax.value_and_grad(self._loss, **self.options)(
            state.params, batch, state=state
        )
        return state.apply_gradients(grads=grads, stats=stats)

    def put(self, batch):
        return (
            jax.tree.map(_per_device, batch)
            if self.how == "pmap"
            else place(batch, self.mesh, P(self.axes))
        )

    def compiled(self):
        return self.step.lower(self.state, self.put(next(batches()))).compile().as_text()

    def train(self):
        """The final parameters, whole, and the metrics."""
        state = self.state
        for batch in batches():
            state = jax.block_until_ready(self.step(state, self.put(batch)))
        if self.how == "pmap":
            params = jax.tree.map(
                lambda x, spec: np.concatenate(x) if spec else x[-1],
                jax.device_get(state.params),
                self.specs.params,
            )
            return params, jax.device_get(gradjax.metrics(state))
        gather = jax.jit(
            lambda s: (s.params, gradjax.metrics(s)),
            out_shardings=jax.NamedSharding(self.mesh, P()),
        )
        return jax.device_get(gather(state))


def _per_device(x, split=True):
    """This process's rows for pmap."""
    rows = x.reshape(4, -1, *x.shape[1:]) if split else x
    return np.split(rows, jax.process_count())[jax.process_index()]
