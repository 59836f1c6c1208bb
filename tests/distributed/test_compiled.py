"""What the compiled training step sends between devices."""

import math
import re

import pytest

from tests.distributed import model

COLLECTIVE = re.compile(
    r"= (.*?) (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
)


def collectives(text):
    """Each collective's kind, the sizes of its arrays, and its line."""
    for line in text.splitlines():
        if match := COLLECTIVE.search(line):
            shapes = re.findall(r"\[([\d,]*)\]", match[1])
            yield match[2], [math.prod(map(int, filter(None, s.split(",")))) for s in shapes], line


@pytest.mark.parametrize("mode", ["pmap", "shard_map", "unchecked", "auto", "explicit"])
def test_one_all_reduce_of_the_gradients_and_no_gather(mode):
    found = list(collectives(model.Run(mode, microbatches=4).compiled()))
    assert {kind for kind, _, _ in found} == {"all-reduce"}
    ((sizes, line),) = [(sizes, line) for _, sizes, line in found if 8 * 12 in sizes]
    assert (sizes.count(8 * 12), sizes.count(12)) == (1, 1)
    assert "/while/" not in line
    assert max(size for _, sizes, other in found if other != line for size in sizes) <= 4


@pytest.mark.parametrize("mode", ["shard_map-fsdp", "unchecked-fsdp", "pmap-fsdp"])
def test_norm_and_guard_add_a_fixed_number_of_scalars_and_a_flag_for_each_leaf(mode):
    def added(extra_leaves):
        run = model.Run(mode, extra_leaves=extra_leaves, weighted=False, track=False)
        found = list(collectives(run.compiled()))
        # The loss gathers the first layer itself, and the backward pass scatters its gradient.
        assert sorted(kind for kind, _, _ in found if kind != "all-reduce") == [
            "all-gather",
            "reduce-scatter",
        ]
        sizes = [size for kind, sizes, _ in found if kind == "all-reduce" for size in sizes]
        assert sizes.count(12) == 1 + extra_leaves
        sizes.remove(3 + extra_leaves)
        return [size for size in sizes if size != 12]

    few = added(1)
    assert set(few) == {1}
    assert added(8) == few
