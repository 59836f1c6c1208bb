"""What the large arrays of a state show: values that are not finite, and idle weights."""

import enum
import functools
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from gradjax.core import trees
from gradjax.core.optax_states import MOMENTS, TRAIN_STATE, moments_in
from gradjax.core.registry import is_from_optax
from gradjax.core.sharding import types
from gradjax.core.states import Node, arrays_in, walk
from gradjax.core.trees import Path, Tree, endings, is_inexact, name_of, some_of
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


class Held(NamedTuple):
    """An array of floats, with its path in the whole tree. `by_member` adds its `Content`."""

    path: Path
    role: Role
    array: Any
    content: Any = None


def held_in(tree: Tree, nodes: list[Node]) -> list[Held]:
    """The arrays that should be finite. Thresholds and the metrics of the last step need not be."""
    declared = {node.path: node for node in walk(nodes) if node.kind.cls}
    names = {name_of(path) for _, path, _ in moments_in(nodes)}
    for state in pipelines_in(nodes):
        if state.guard:
            names.update(trees.decode_names(types.on_host(state.guard.leaf_names)))

    @functools.cache
    def scalar_rank(owner: Node) -> int:
        """The rank that a count has in this state. It is above 0 under `vmap`."""
        ranks = [np.ndim(leaf) for leaf in jax.tree.leaves(owner.source) if not is_inexact(leaf)]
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
            if field == "params" and trees.FP8_COLLECTION not in path:
                return Role.PARAMETER
            return None if is_scalar else Role.STATISTIC
        is_optimizers = field in owner.kind.inner or is_from_optax(owner.kind.cls)
        is_moment = not is_scalar or field in MOMENTS
        return Role.MOMENT if is_optimizers and is_moment else None

    roles = [(path, role_of(path, x), x) for path, x in arrays_in(tree) if is_inexact(x)]
    return [Held(path, role, array) for path, role, array in roles if role is not None]


def by_member(held: list[Held], members: tuple[int, ...]) -> dict[tuple[int, ...], list[Held]]:
    """The arrays with the content that each member of a `vmap` or `pmap` has. Each is read once."""
    found: dict[tuple[int, ...], list[Held]] = {member: [] for member in np.ndindex(members)}
    for own in held:
        depth = len(members) if np.shape(own.array)[: len(members)] == members else 0
        contents = np.broadcast_to(_content_of(own.array, depth), members)
        for member, content in np.ndenumerate(contents):
            found[member].append(own._replace(content=content))
    return found


def not_finite(held: list[Held], pipelines: list[Stages], home: Path) -> list[Finding]:
    """A finding for each role that has such arrays. The first is the cause of the others.

    `home` is the start of the paths, which the names leave out.
    """

    def names(role: Role, least: Content) -> tuple[str, ...]:
        paths = [own.path for own in held if own.role is role and own.content >= least]
        return tuple(name_of(path[len(home) :]) for path in paths)

    parameters = names(Role.PARAMETER, Content.MINUS_INFINITY)
    moments = names(Role.MOMENT, Content.MINUS_INFINITY)
    # A model may keep a mask of minus infinity.
    statistics = names(Role.STATISTIC, Content.NAN_OR_INFINITY)
    if any(state.guard or state.accumulator or state.spikes for state in pipelines):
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


def standing_still(held: list[Held], run: Node, home: Path) -> list[Finding]:
    """Findings on the weights of a run that do not move, although nothing is dropped."""
    found = []
    pipelines = list(pipelines_in([run]))
    has_partition = any(node.is_a(optax.PartitionState) for node in walk([run]))
    rounded = [own for own in held if own.role is Role.PARAMETER and trees.has_16_bits(own.array)]
    if has_partition:
        # Only its moments show that a leaf in a partition is trained. A frozen one has none.
        trained = {path for _, path, _ in moments_in([run])}
        rounded = [own for own in rounded if not trained.isdisjoint(endings(own.path))]
    if rounded and pipelines and not any(state.guard or state.rounding for state in pipelines):
        names = tuple(name_of(own.path[len(home) :]) for own in rounded)
        text = (
            f"These {rounded[0].array.dtype} parameters round their updates away: "
            f"{some_of(names)}.\nAdd gradjax.skip_nonfinite, which rounds them stochastically, "
            "or keep the parameters in float32."
        )
        found.append(Finding("rounded_updates", None, names, text))
    if groups := _without_gradient(held, run, has_partition):
        text = (
            f"These groups have never had a gradient: {some_of(groups)}.\nLook for a "
            "stop_gradient, an output that the loss does not use, or units that are dead. If "
            "they are meant to be frozen, leave them out of the parameters."
        )
        found.append(Finding("no_gradient", None, groups, text))
    return found


def _without_gradient(held: list[Held], run: Node, has_partition: bool) -> tuple[str, ...]:
    """Told by `track_layers`, which knows each stacked layer, or else by moments of zero."""
    contents = {own.path: own.content for own in held}
    is_zero = defaultdict(list)
    for node, path, whole_path in moments_in([run]):
        # Flax makes moments for fp8 state that `wrt` names, and they are never used.
        if whole_path in contents and not _FP8_NAME.search(name_of(path)):
            # `node.state` would bring an optimizer's other arrays to the host too.
            counts = jax.tree.leaves(node.fields.get("count"))
            is_old = any(node.view(count) >= _FEWEST_STEPS for count in counts)
            zeros = contents[whole_path] == Content.ZEROS
            is_zero[name_of(path[:-1] or path)].append(is_old and zeros)
    groups = [group for group, flags in is_zero.items() if all(flags)]
    idle = []
    for state in pipelines_in([run]):
        layers = state.layers.layers if state.layers and state.layers.has_groups else None
        if not layers or layers.layer_usual_counts.max() < _FEWEST_STEPS:
            continue
        for group, count in zip(layers.group_names, layers.layer_usual_counts, strict=True):
            # In a partition, a group without moments is frozen on purpose.
            is_idle = not count and (not has_partition or _is_in_one_of(group, is_zero))
            if is_idle and not _is_in_one_of(group, groups):
                idle.append(group)
    return tuple(dict.fromkeys(groups + idle))


def _is_in_one_of(group: str, modules: Iterable[str]) -> bool:
    """Whether the group is one of the modules, or one of the layers that they stack."""
    return any(re.fullmatch(rf"{re.escape(module)}(/\d+)*", group) for module in modules)


def _content_of(array: Any, depth: int) -> np.ndarray:
    """The `Content` for each index of the first `depth` axes. No array leaves its devices."""
    if not isinstance(array, jax.Array) or [d.platform for d in array.devices()] == ["cpu"]:
        # NumPy has read such an array before XLA would have compiled a program for its shape.
        array = np.asarray(array)
        axes = tuple(range(depth, array.ndim))
        if np.isfinite(array).all():
            return (array != 0).any(axes).astype(np.int8)
        return _of_each_value(array, np).max(axes, initial=0)
    if array.is_fully_addressable:
        return np.asarray(_on_device(array, depth))
    # A program over all hosts would hang unless each of them asked, so each reads its own shards.
    return np.max([_on_device(shard.data, 0) for shard in array.addressable_shards])


@functools.partial(jax.jit, static_argnums=1)
def _on_device(array: jax.Array, depth: int) -> jax.Array:
    contents = _of_each_value(types.for_arithmetic(array), jax.numpy)
    return contents.max(tuple(range(depth, array.ndim)), initial=0)


def _of_each_value(array: Any, xp: Any) -> Any:
    is_bad = ~xp.isfinite(array)
    # Each test that holds takes the value one `Content` further.
    return sum(test.astype(np.int8) for test in (array != 0, is_bad, is_bad & (array != -np.inf)))
