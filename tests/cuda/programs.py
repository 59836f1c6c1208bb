"""Compiles for H100s that are not there, and reads what XLA has made of a function."""

import functools
import math
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.helpers import ROOT

LAYOUTS = ["one", "data-parallel", "fsdp", "shard_map"]
# Only parameters and arrays of their shape have this many values, even as one device's shard.
LARGE = 2**15
# This trims only the work on the kernels' machine code, which no test reads.
_QUICKLY = {"xla_backend_optimization_level": 0, "xla_gpu_disable_gpuasm_optimizations": True}
_OPERATION = re.compile(r"^\s*(?:ROOT )?\S+ = (\(.*?\)|\S+) ([a-z-]+?)(?:-start)?\(", re.MULTILINE)


@functools.cache
def gpus():
    jax.devices()  # This loads the CUDA plugin.
    target = (ROOT / "benchmarks/h100.txtpb").read_text()
    return topologies.get_topology_desc(
        "gpu", "cuda", target_config=target, topology="1x1x8"
    ).devices


class Program(NamedTuple):
    """The optimized HLO, and the kinds of the work that the host launches by itself."""

    text: str
    launches: list[str]

    @property
    def waits_for_the_host(self):
        """A branch outside every CUDA graph sends its condition to the host."""
        return "kConditional" in self.launches or "callback" in self.text

    @property
    def keeps_the_overflow_of_fp16(self):
        return bool(
            re.search(r"reduce-precision\(.*exponent_bits=5|= f16\[.* convert\(", self.text)
        )

    @property
    def all_reduces(self):
        return sum(name == "all-reduce" for _, name in _OPERATION.findall(self.text))

    @property
    def moved_parameters(self):
        """The operations that copy a large array, or send it to other devices."""
        moves = ("copy", "all-gather", "all-to-all", "collective-permute", "all-reduce")
        return [
            f"{name} {shapes}"
            for shapes, name in _OPERATION.findall(self.text)
            if name in moves and _largest_size(shapes) >= LARGE
        ]


def _largest_size(shapes):
    dimensions = re.findall(r"\[([\d,]+)\]", shapes)
    return max((math.prod(map(int, own.split(","))) for own in dimensions), default=1)


def spec_of(layout, leaf):
    return P("data") if layout in ("fsdp", "shard_map") and leaf.size >= LARGE else P()


def compiled(layout, step, carry, *constants):
    """The program of `step(carry, *constants)`, which returns the next carry in its place."""
    mesh = Mesh(gpus()[: 1 if layout == "one" else 8], ("data",), (AxisType.Auto,))

    def placed(leaf):
        sharding = NamedSharding(mesh, spec_of(layout, leaf))
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    arguments = jax.tree.map(placed, jax.eval_shape(lambda: (carry, *constants)))
    if layout == "shard_map":
        specs = jax.tree.map(lambda leaf: leaf.sharding.spec, arguments)
        step = jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=specs[0])
    shardings = jax.tree.map(lambda leaf: leaf.sharding, arguments[0])
    lowered = jax.jit(step, donate_argnums=0, out_shardings=shardings).lower(*arguments)
    with tempfile.TemporaryDirectory() as folder:
        text = lowered.compile({"xla_dump_to": folder, **_QUICKLY}).as_text()
        # The second file is there only if XLA has made any CUDA graph.
        patterns = ["*thunk_sequence.txt", "*after_thunk_passes.txt"]
        *_, thunks = (path for pattern in patterns for path in Path(folder).glob(pattern))
        return Program(text, re.findall(r"^\d+: (\w+)", thunks.read_text(), re.MULTILINE))
