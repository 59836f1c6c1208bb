"""What the large arrays of a state show: values that are not finite, and idle weights."""

import dataclasses
import enum
import functools
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
import optax

from gradjax.core.optax_states import MOMENTS, TRAIN_STATE, moments_in
from gradjax.core.registry import is_from_optax
from gradjax.core.sharding import types
from gradjax.core.states import Node, arrays_in, walk
from gradjax.core.trees import (
    FP8_COLLECTION,
    Path,
    Tree,
    decode_names,
    endings,
    has_16_bits,
    is_inexact,
    name_of,
    some_of,
)
from gradjax.pipeline.pipeline import Stages, pipelines_in
from gradjax.reporting.finding import Finding

_FP8_NAME = re.compile(r"(input|kernel|output_grad)_(scale|amax_history)$")
# Until then, a weight that starts at zero can keep the gradient from the layers before it.
_FEWEST_STEPS = 5


class Role(enum.Enum):
    """What an array is to the run."""

    PARAMETER = enum.auto()
    MOMENT = enum.auto()
    STATISTIC = enum.auto()


class Content(enum.IntEnum):
    """The worst that an array holds."""

    ZEROS = 0
    FINITE = 1
    MINUS_INFINITY = 2
    NAN_OR_INFINITY = 3


@dataclasses.dataclass(frozen=True, eq=False)
class Held:
    """An array of floats, with its path in the whole tree."""

    path: Path
    role: Role
    array: Any
    _contents: dict[tuple[int, ...], np.ndarray] = dataclasses.field(default_factory=dict)

    def content(self, members: tuple[int, ...], member: tuple[int, ...]) -> int:
        """The `Content` of one member's part. The array is read once, and where it lies."""
        if members not in self._contents:
            depth = len(members) if np.shape(self.array)[: len(members)] == members else 0
            self._contents[members] = np.broadcast_to(_content_of(self.array, depth), members)
        return self._contents[members][member]


def held_in(tree: Tree, nodes: list[Node]) -> list[Held]:
    """The arrays that should be finite. Thresholds and the metrics of the last step need not be."""
    declared = {node.path: node for node in walk(nodes) if node.kind.cls}
    guards = [state.guard for state in pipelines_in(nodes) if state.guard]
    names = {name for guard in guards for name in decode_names(types.on_host(guard.leaf_names))}
    names |= {name_of(path) for _, path, _ in moments_in(nodes)}

    @functools.cache
    def scalar_rank(owner: Node) -> int:
        """The rank that a count has in this state. It is above 0 under `vmap`."""
        ranks = [np.ndim(array) for _, array in arrays_in(owner.source) if not is_inexact(array)]
        return min(ranks, default=0)

    def role_of(path: Path, array: Any) -> Role | None:
        starts = (path[:length] for length in reversed(range(len(path))))
        owners = (declared[start] for start in starts if start in declared)
        owner = next((own for own in owners if path[len(own.path)] not in own.kind.parts), None)
        if owner is None:
            # This is a model beside its optimizer, which knows the names of the parameters.
            if "params" in path or any(name_of(end) in names for end in endings(path)):
                return Role.PARAMETER
            return Role.STATISTIC if np.ndim(array) else None
        field = path[len(owner.path)]
        is_scalar = np.ndim(array) == scalar_rank(owner)
        if owner.kind.title == TRAIN_STATE.title and field != "opt_state":
            if field == "params" and FP8_COLLECTION not in path:
                return Role.PARAMETER
            return None if is_scalar else Role.STATISTIC
        is_optimizers = field in owner.kind.inner or is_from_optax(owner.kind.cls)
        is_moment = not is_scalar or field in MOMENTS
        return Role.MOMENT if is_optimizers and is_moment else None

    roles = [(path, role_of(path, x), x) for path, x in arrays_in(tree) if is_inexact(x)]
    return [Held(path, role, array) for path, role, array in roles if role is not None]


@dataclasses.dataclass(frozen=True)
class Contents:
    """The arrays that belong to one run, as one member of a `vmap` or `pmap` has them.

    Attributes:
        nodes: The run's state, seen as that member. It is empty for arrays that belong to none.
        home: The start of the paths, which the names leave out.
    """

    held: list[Held]
    nodes: list[Node]
    home: Path
    members: tuple[int, ...]
    member: tuple[int, ...]

    def not_finite(self) -> list[Finding]:
        """A finding for each role that has such arrays. The first is the cause of the others."""
        parameters = self._nonfinite(Role.PARAMETER, Content.MINUS_INFINITY)
        moments = self._nonfinite(Role.MOMENT, Content.MINUS_INFINITY)
        # A model may keep a mask of minus infinity.
        statistics = self._nonfinite(Role.STATISTIC, Content.NAN_OR_INFINITY)
        if any(state.guard or state.accumulator or state.spikes for state in self._pipelines):
            cause = (
                "Only finite gradients are applied, so the optimizer made these values, unless "
                "they were loaded so. Look at its learning rate, at each schedule's value at count "
                "0, and at its eps."
            )
        else:
            cause = "A gradient or the optimizer made them."
        cure = (
            "Skipping steps cannot repair them. Go back to an earlier state, on which "
            "gradjax.check_numerics(train_step)(state, batch) finds the line."
        )
        of_moments = f"The optimizer's moments are not finite: {some_of(moments)}."
        of_statistics = (
            "Batch statistics, or other arrays that are not trained, are not finite: "
            f"{some_of(statistics)}.\nThe model will be wrong in evaluation. The guard cannot hold "
            "back what a trainer writes itself. Reset them, and let them pass through "
            "gradjax.value_and_grad(carry=) or gradjax.nnx.value_and_grad, which keep them finite."
        )
        of_parameters = f"The parameters are not finite: {some_of(parameters)}.\n{cause} {cure}"
        of_moments += "" if parameters else f"\n{cause} {cure}"
        found = [
            Finding("nonfinite_parameters", None, parameters, of_parameters),
            Finding("nonfinite_moments", None, moments, of_moments),
            Finding("nonfinite_statistics", None, statistics, of_statistics),
        ]
        return [finding for finding in found if finding.where]

    def standing_still(self) -> list[Finding]:
        """Findings on the weights that do not move, although nothing is dropped."""
        found = []
        parameters = {own.path: own.array for own in self.held if own.role is Role.PARAMETER}
        rounded = [path for path, array in parameters.items() if has_16_bits(array)]
        if any(node.is_a(optax.PartitionState) for node in walk(self.nodes)):
            # Only its moments show that a leaf in a partition is trained. A frozen one has none.
            trained = {path for _, path, _ in moments_in(self.nodes)}
            rounded = [path for path in rounded if not trained.isdisjoint(endings(path))]
        if rounded and self._pipelines and not any(x.guard or x.rounding for x in self._pipelines):
            names = tuple(name_of(path[len(self.home) :]) for path in rounded)
            text = (
                f"These {parameters[rounded[0]].dtype} parameters round their updates away: "
                f"{some_of(names)}.\nAdd gradjax.skip_nonfinite, which rounds them stochastically, "
                "or keep the parameters in float32."
            )
            found.append(Finding("rounded_updates", None, names, text))
        if groups := self._without_gradient():
            text = (
                f"These groups have never had a gradient: {some_of(groups)}.\nLook for a "
                "stop_gradient, an output that the loss does not use, or units that are dead. If "
                "they are meant to be frozen, leave them out of the parameters."
            )
            found.append(Finding("no_gradient", None, tuple(groups), text))
        return found

    @functools.cached_property
    def _pipelines(self) -> list[Stages]:
        return list(pipelines_in(self.nodes))

    def _nonfinite(self, role: Role, least: Content) -> tuple[str, ...]:
        held = [own for own in self.held if own.role is role and self._content(own) >= least]
        return tuple(name_of(own.path[len(self.home) :]) for own in held)

    def _content(self, held: Held) -> int:
        return held.content(self.members, self.member)

    def _without_gradient(self) -> list[str]:
        """Told by `track_layers`, which knows each stacked layer, or else by moments of zero."""
        by_path = {own.path: own for own in self.held}
        is_zero = defaultdict(list)
        for node, path, whole_path in moments_in(self.nodes):
            # Flax makes moments for fp8 state that `wrt` names, and they are never used.
            if whole_path in by_path and not _FP8_NAME.search(name_of(path)):
                # `node.state` would bring an optimizer's other arrays to the host too.
                counts = jax.tree.leaves(node.fields.get("count"))
                is_old = any(node.view(count) >= _FEWEST_STEPS for count in counts)
                zeros = self._content(by_path[whole_path]) == Content.ZEROS
                is_zero[name_of(path[:-1] or path)].append(is_old and zeros)
        groups = [group for group, flags in is_zero.items() if all(flags)]
        has_partition = any(node.is_a(optax.PartitionState) for node in walk(self.nodes))
        idle = []
        for state in self._pipelines:
            for group in _idle_groups(state):
                # In a partition, a group without moments is frozen on purpose.
                is_trained = not has_partition or _is_in_one_of(group, is_zero)
                if is_trained and not _is_in_one_of(group, groups):
                    idle.append(group)
        return list(dict.fromkeys(groups + idle))


def _idle_groups(state: Stages) -> list[str]:
    """The groups of `track_layers` that have never had a gradient."""
    if not state.layers or not state.layers.has_groups:
        return []
    counts = state.layers.layers.layer_usual_counts
    if counts.max() < _FEWEST_STEPS:
        return []
    return [name for name, n in zip(state.layers.layers.group_names, counts, strict=True) if not n]


def _is_in_one_of(group: str, modules: Iterable[str]) -> bool:
    """Whether the group is one of the modules, or one of the layers that they stack."""
    return any(re.fullmatch(rf"{re.escape(module)}(/\d+)*", group) for module in modules)


def _content_of(array: Any, depth: int) -> np.ndarray:
    """The `Content` for each index of the first `depth` axes. No array leaves its devices."""
    if not isinstance(array, jax.Array) or [d.platform for d in array.devices()] == ["cpu"]:
        return _in_host_memory(np.asarray(array), depth)
    if array.is_fully_addressable:
        return np.asarray(_on_device(array, depth))
    # A program over all hosts would hang unless each of them asked, so each reads its own shards.
    return np.max([_on_device(shard.data, 0) for shard in array.addressable_shards])


def _in_host_memory(array: np.ndarray, depth: int) -> np.ndarray:
    """NumPy has read such an array before XLA would have compiled a program for its shape."""
    axes = tuple(range(depth, array.ndim))
    if np.isfinite(array).all():
        return (array != 0).any(axes).astype(np.int8)
    return _of_each_value(array, np).max(axes, initial=0)


@functools.partial(jax.jit, static_argnums=1)
def _on_device(array: jax.Array, depth: int) -> jax.Array:
    contents = _of_each_value(types.for_arithmetic(array), jax.numpy)
    return contents.max(tuple(range(depth, array.ndim)), initial=0)


def _of_each_value(array: Any, xp: Any) -> Any:
    is_bad = ~xp.isfinite(array)
    # Each test that holds takes the value one `Content` further.
    return sum(test.astype(np.int8) for test in (array != 0, is_bad, is_bad & (array != -np.inf)))
