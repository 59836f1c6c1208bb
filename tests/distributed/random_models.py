"""Small models with real traffic between devices, drawn at random and checked on one device.

`python -m tests.distributed.random_models FIRST LAST` checks the draws with those seeds.
"""

import collections
import dataclasses
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

import gradjax
from tests.helpers import close, mesh_of, place, random_tree

ROWS, POSITIONS, WIDTH, HIDDEN = 8, 4, 4, 4
MESHES = [
    {"data": 4},
    {"data": 2},
    {"seq": 2},
    {"seq": 4},
    {"model": 2},
    {"data": 2, "seq": 2},
    {"data": 2, "model": 2},
    {"seq": 2, "model": 2},
]


@dataclasses.dataclass(frozen=True)
class Draw:
    """One model and one way to run it.

    Attributes:
        fsdp: The axis over which the first layer's rows are split, if any.
        attention: How a position reads the others along "seq".
        gathers_output: Whether the tensor-parallel layer gathers its features, or sums products.
        every_leaf_split: Whether the one leaf that is whole along "model" is left out.
        divides_by_zero: Whether the mean over no tokens is 0 / 0.
        scanned: Whether the first layer runs inside a `scan`.
    """

    seed: int
    mapping: str
    sizes: dict
    fsdp: str | None
    attention: str
    gathers_output: bool
    every_leaf_split: bool
    divides_by_zero: bool
    scanned: bool
    mask: str
    microbatches: int
    replicas: int
    scale: float | None

    @classmethod
    def of(cls, seed):
        rng = np.random.default_rng(seed)

        def one_of(*choices):
            return choices[rng.integers(len(choices))]

        mapping = one_of("checked", "checked", "unchecked", "unchecked", "pmap", "auto", "explicit")
        sizes = one_of(*(sizes for sizes in MESHES if mapping != "pmap" or len(sizes) == 1))
        is_jit = mapping in ("auto", "explicit")
        return cls(
            seed=seed,
            mapping=mapping,
            sizes=sizes,
            fsdp=one_of(None, *(axis for axis in sizes if axis != "model")),
            attention=one_of("gather", "ring", "mean"),
            gathers_output=one_of(False, True),
            every_leaf_split=one_of(False, True),
            divides_by_zero=one_of(False, True),
            scanned=one_of(False, True),
            mask=one_of("none", "scattered", "prompt", "padded rows", "both"),
            microbatches=one_of(1, 2),
            replicas=one_of(1, sizes.get("data", 2)) if is_jit else 1,
            scale=one_of(None, 1024.0),
        )

    def axis(self, name):
        return name if name in self.sizes else None

    def data(self):
        shapes = {"first": (WIDTH, HIDDEN), "last": (HIDDEN,), "gain": ()}
        params = random_tree(self.seed, shapes)
        if self.every_leaf_split:
            del params["gain"]
        x, y = random_tree(self.seed + 1, [(ROWS, POSITIONS, WIDTH), (ROWS, POSITIONS)])
        mask = np.ones((ROWS, POSITIONS), np.float32)
        if self.mask == "scattered":
            mask *= np.random.default_rng(self.seed).integers(0, 3, mask.shape) // 2 * 3
            mask[0, 0] = 1
        if self.mask in ("prompt", "both"):
            mask[:, : POSITIONS // 2] = 0
        if self.mask in ("padded rows", "both"):
            mask[: ROWS // 2] = mask[1::2] = 0
        return params, (x, y, mask)

    def specs(self):
        params = {"first": P(self.fsdp, self.axis("model")), "last": P(self.axis("model"))}
        if not self.every_leaf_split:
            params["gain"] = P()
        return params, P(self.axis("data"), self.axis("seq"))

    def loss(self, params, batch, axes=()):
        """The loss on one device's part of everything. With no `axes`, the whole model's."""
        x, y, mask = batch

        def gathered(value, axis, dimension):
            return (
                lax.all_gather(value, axis, axis=dimension, tiled=True) if axis in axes else value
            )

        def layer(x, first):
            first = gathered(first * params.get("gain", 1.0), self.fsdp, 0)
            sharding = jax.typeof(first).sharding
            if sharding.spec[0]:
                # On Explicit axes, the model itself gathers its FSDP weights.
                first = jax.reshard(first, sharding.update(spec=P(None, sharding.spec[1])))
            return jnp.tanh(jnp.sum(x[..., None] * first, -2))

        if self.scanned:
            hidden = lax.scan(lambda _, w: (None, layer(x, w)), None, params["first"][None])[1][0]
        else:
            hidden = layer(x, params["first"])
        hidden = hidden + self._context(hidden, "seq" in axes)
        if self.gathers_output:
            output = jnp.sum(gathered(hidden * params["last"], "model", 2), -1)
        else:
            output = jnp.sum(hidden * params["last"], -1)
            output = lax.psum(output, "model") if "model" in axes else output
        if self.mask == "none":
            return jnp.mean((output - y) ** 2)
        tokens = mask.sum() if self.divides_by_zero else jnp.maximum(mask.sum(), 1)
        return jnp.sum(mask * (output - y) ** 2) / tokens

    def _context(self, hidden, is_split):
        """The mean over all positions, by one of three kinds of collective."""
        local = hidden.mean(1, keepdims=True)
        if not is_split:
            return local
        if self.attention == "gather":
            return lax.all_gather(hidden, "seq", axis=1, tiled=True).mean(1, keepdims=True)
        if self.attention == "mean":
            return lax.pmean(local, "seq")
        count, total = self.sizes["seq"], local
        for _ in range(count - 1):
            local = lax.ppermute(local, "seq", [(i, (i + 1) % count) for i in range(count)])
            total = total + local
        return total / count

    def run(self):
        """The loss and the whole gradients, as gradjax gives them."""
        params, batch = self.data()
        param_specs, batch_spec = self.specs()
        is_jit = self.mapping in ("auto", "explicit")
        axes = () if is_jit else tuple(self.sizes)
        grad_fn = gradjax.value_and_grad(
            lambda params, batch: self.loss(params, batch, axes),
            microbatches=self.microbatches,
            replicas=self.replicas,
            axis_name=tuple(axis for axis in axes if axis != "model"),
            sharded_over=param_specs if self.mapping in ("pmap", "unchecked") else None,
            weight_fn=None if self.mask == "none" else lambda batch: batch[2].sum(),
        )

        def step(params, batch):
            state = self.scale and gradjax.static_loss_scale(self.scale)
            loss, grads, _ = grad_fn(params, batch, state=state)
            return loss[None], grads

        if self.mapping == "pmap":
            return self._under_pmap(step, params, batch)
        mesh = mesh_of(self.mapping == "explicit", **self.sizes)
        if not is_jit:
            step = jax.shard_map(
                step,
                mesh=mesh,
                in_specs=(param_specs, batch_spec),
                out_specs=(P(axes), param_specs),
                check_vma=self.mapping == "checked",
            )
        return jax.jit(step)(place(params, mesh, param_specs), place(batch, mesh, batch_spec))

    def _under_pmap(self, step, params, batch):
        ((axis, count),) = self.sizes.items()
        param_specs, batch_spec = self.specs()

        def cut(value, spec):
            pieces = (
                np.split(value, count, list(spec).index(axis)) if axis in spec else [value] * count
            )
            return np.stack(pieces)

        def joined(pieces, spec):
            return np.concatenate(pieces, list(spec).index(axis)) if axis in spec else pieces[0]

        loss, grads = jax.pmap(step, axis, backend="cpu")(
            jax.tree.map(cut, params, param_specs), tuple(cut(x, batch_spec) for x in batch)
        )
        return loss, jax.tree.map(joined, jax.device_get(grads), param_specs)

    def check(self):
        """Returns "right" or "error", and fails on a wrong answer or complaint."""
        try:
            loss, grads = self.run()
        except ValueError as error:
            self._check_complaint(error)
            return "error"
        expected_loss, expected = jax.jit(jax.value_and_grad(self.loss))(*self.data())
        close((loss, grads), (expected_loss, expected), 1e-4, 1e-5)
        return "right"

    def _check_complaint(self, complaint):
        """The only fault that a draw can have is a loss for each device of the tensor axis."""
        assert "'model'" in str(complaint), complaint
        assert "axis_name" in str(complaint), complaint
        assert self.gathers_output or self.mapping in ("pmap", "unchecked"), complaint


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    outcomes = collections.Counter()
    for seed in range(*map(int, sys.argv[1:])):
        try:
            outcomes[Draw.of(seed).check()] += 1
        except Exception as error:
            outcomes["FAILED"] += 1
            print(Draw.of(seed), repr(error)[:600], sep="\n", flush=True)
        if seed % 50 == 49:
            jax.clear_caches()
    print(dict(outcomes))
    sys.exit(bool(outcomes["FAILED"]))
