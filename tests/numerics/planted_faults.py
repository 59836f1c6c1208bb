"""Random small programs, each with one fault planted at a random line, iteration and element.

`python -m tests.numerics.planted_faults 0 300` checks the seeds from 0 to 299.
"""

import collections
import dataclasses
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import gradjax

SIZE = 4
# Each is added to half of x, so what is not finite stays so, and all else stays small.
HARMLESS = [
    "jnp.tanh(x @ w)",
    "jax.nn.relu(jnp.sin(x))",
    "jax.nn.softmax(jnp.where(causal, x, -jnp.inf))",
    "jax.nn.softmax(x + jnp.where(causal, 0, -jnp.inf).astype(x.dtype))",
    "jax.nn.softmax(x + jnp.log(causal.astype(x.dtype)))",
    "jax.nn.softmax(jnp.where(causal, x, jnp.finfo(x.dtype).min))",
    "jnp.exp(jax.nn.log_softmax(jnp.where(causal, x @ w, -jnp.inf)))",
    "jnp.where(x > 0, jnp.sqrt(lax.stop_gradient(x)), 0) / 4",
    "jnp.nan_to_num(jnp.sqrt(lax.stop_gradient(x))) / 4",
    "jnp.where(causal, x, -jnp.inf).max(axis=1, keepdims=True) / 4",
]
# `hit` is 1 at the planted element in the planted iteration, and otherwise 0. Each fault has its
# cause, and whether it is in the backward pass.
FAULTS = {
    "jnp.log(1 - hit)": ("invalid", False),
    "jnp.sqrt(1 - 2 * hit)": ("invalid", False),
    "(1 - hit) / (1 - hit)": ("invalid", False),
    "jnp.exp(200 * hit)": ("overflow", False),
    "-3 * (hit * (float(jnp.finfo(x.dtype).max) / 2))": ("overflow", False),
    "jnp.take(w[0], 9 * hit.astype(int))": ("invalid", False),
    "jax.nn.softmax(jnp.where(hit[..., None] > 0, -jnp.inf, w[0, :2]))[..., 0]": ("invalid", False),
}
FAULTS_OF_GRADIENTS = {
    "jnp.sqrt((1 - hit) * (2 + jnp.sin(x)))": ("invalid", True),
    "jnp.where(hit > 0, 0, jnp.sqrt(2 + jnp.sin(x) - 9 * hit))": ("invalid", False),
    "jnp.where(hit > 0, 0, jnp.log((1 - hit) * (2 + jnp.sin(x))))": ("invalid", False),
}
# How each kind of block is called. Its body takes x, and a loop's body takes its counter too.
CALLS = {
    "scan": "lax.scan(lambda x, i: ({body}(x, i), None), x, jnp.arange(3))[0]",
    "reversed": "lax.scan(lambda x, i: ({body}(x, i), None), x, jnp.arange(3), reverse=True)[0]",
    "while": "lax.while_loop(lambda c: c[1] < 3, lambda c: ({body}(*c), c[1] + 1), (x, 0))[0]",
    "cond": "lax.cond(w[0, 0] < 9, {body}, lambda x: jnp.log(x - 99), x)",
    "remat": "jax.checkpoint({body})(x)",
    "jit": "jax.jit({body})(x)",
    "vmap": "jax.vmap({body})(jnp.stack([x, x]))[1]",
}
LOOPS = ("scan", "reversed", "while")
TRANSFORMS = {
    "value": lambda f: f,
    "grad": jax.grad,
    "value_and_grad": jax.value_and_grad,
    "jitted": lambda f: jax.jit(jax.value_and_grad(f)),
}


@dataclasses.dataclass
class Program:
    lines: list
    # For each harmless statement: its place among the lines, and the blocks around it.
    places: list


def write_block(rng, program, kinds, around):
    indent = "    " * (len(around) + 1)
    for _ in range(rng.integers(2, 4)):
        if len(around) < 3 and rng.random() < 0.4:
            kind = rng.choice(kinds)
            body = f"body{len(program.lines)}"
            counter = f", i{len(around)}" if kind in LOOPS else ""
            program.lines.append(f"{indent}def {body}(x{counter}):")
            write_block(rng, program, kinds, [*around, kind])
            program.lines.append(f"{indent}    return x")
            program.lines.append(f"{indent}x = {CALLS[kind].format(body=body)}")
        else:
            program.places.append((len(program.lines), around))
            program.lines.append(f"{indent}x = x / 2 + {rng.choice(HARMLESS)}")


def check(seed):
    """Returns the fault that was planted. Without its hit, the same program must be healthy."""
    rng = np.random.default_rng(seed)
    transform = rng.choice(list(TRANSFORMS))
    dtype = [jnp.float16, jnp.bfloat16, jnp.float32][rng.integers(3)]
    kinds = [kind for kind in CALLS if kind != "while" or transform == "value"]
    program = Program(["def loss_fn(x, w, spot):"], [])
    write_block(rng, program, kinds, [])

    faults = FAULTS if transform == "value" else FAULTS | FAULTS_OF_GRADIENTS
    fault = str(rng.choice(list(faults)))
    place, around = program.places[rng.integers(len(program.places))]
    counters = {f"i{n}": int(rng.integers(3)) for n, kind in enumerate(around) if kind in LOOPS}
    indent = "    " * (len(around) + 1)
    factors = "".join(f" * ({name} == {value})" for name, value in counters.items())
    program.lines[place:place] = [f"{indent}hit = spot{factors}", f"{indent}x = x / 2 + {fault}"]
    source = "\n".join([*program.lines, "    return jnp.square(x.astype(jnp.float32)).mean()"])
    names = {"jax": jax, "jnp": jnp, "lax": lax, "causal": jnp.tri(SIZE, dtype=bool)}
    exec(compile(source, f"program{seed}.py", "exec"), names)

    x, w = rng.normal(size=(2, SIZE, SIZE)).astype(dtype)
    checked = gradjax.check_numerics(TRANSFORMS[transform](names["loss_fn"]))
    spot = np.zeros((SIZE, SIZE), dtype)
    report = checked(x, w, spot)
    assert report.origin is None, f"{source}\n{report}"

    element = tuple(rng.integers(SIZE, size=2).tolist())
    spot[element] = 1
    report = checked(x, w, spot)
    origin = report.origin
    assert origin is not None, f"{source}\n{report}"
    got = (origin.file, origin.line, origin.iteration, origin.cause, origin.backward)
    wanted = (f"program{seed}.py", place + 2, tuple(counters.values()), *faults[fault])
    assert got == wanted, f"{got} is not {wanted} under {transform} in\n{source}\n{report}"
    # A vmap adds axes in front, and the fully masked row has one more at the end.
    index = origin.index[:-1] if "softmax" in fault else origin.index
    assert index[-2:] == element, f"{index} is not {element} in\n{source}\n{report}"
    return fault


def main(start, stop):
    found = collections.Counter()
    for seed in range(start, stop):
        try:
            found[check(seed)] += 1
        except AssertionError as error:
            print(f"Seed {seed}: {error}\n", flush=True)
    for fault, count in found.items():
        print(f"{count:4}  {fault}")
    print(f"Found {found.total()} of {stop - start} faults.")
    return found.total() == stop - start


if __name__ == "__main__":
    sys.exit(not main(*map(int, sys.argv[1:])))
