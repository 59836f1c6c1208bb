"""Saying what is wrong with a run: the cause, the place and what to try."""

import dataclasses
import functools
from collections import defaultdict
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from gradjax.core import checks
from gradjax.core.loss_scale import LossScale, can_diverge
from gradjax.core.sharding.types import on_host
from gradjax.core.states import Node, outermost, read, walk
from gradjax.core.trees import Path, Tree, name_of, shared_depth
from gradjax.pipeline.guard import LOSS_FINITE, GuardState
from gradjax.pipeline.pipeline import Stages, pipelines_in
from gradjax.reporting import contents, trends
from gradjax.reporting.contents import Held, Role
from gradjax.reporting.finding import Finding
from gradjax.reporting.history import ROLLED_BACK, History
from gradjax.reporting.incidents import ROUTINE, incidents_of

_USE_METRICS = "Call it outside jit, or return gradjax.metrics(state) from the step."
_ALL_APPLIED = "No step has been dropped."
_MOST_MEMBERS = 3
_OF_WEIGHTS = ("nonfinite_parameters", "nonfinite_moments")
_FATAL = ("diverged", *_OF_WEIGHTS, "nonfinite_statistics")
_INSIDE_MULTI_STEPS = (
    "The guard stands inside optax.MultiSteps, whose batch stays NaN for good after one overflow. "
    "Put the guard around it, or use gradjax.accumulate in its place."
)


class _Verdict(NamedTuple):
    """The findings, and their text together with the lines that any run may get."""

    findings: tuple[Finding, ...]
    text: str

    @property
    def gravity(self) -> int:
        """0 for a healthy run, 1 for trouble, and 2 for a dead run."""
        return max((1 + (finding.kind in _FATAL) for finding in self.findings), default=0)

    def headed(self, heading: str) -> "_Verdict":
        """The verdict with a line before its text, and before that of each finding."""
        found = (own._replace(text=f"{heading}\n{own.text}") for own in self.findings)
        return _Verdict(tuple(found), f"{heading}\n{self.text}")


def findings(state: Tree, *, history: Any = None) -> list[Finding]:
    """What is wrong with a run, for a program to act on. `explain` is the text of these findings.

    The gravest comes first, and a cause before its symptoms. A healthy run has none. Each has a
    `kind`, the `step` at which the trouble began or `None`, a tuple `where` of layers or leaves,
    and a `text`.

    | `kind` | Meaning |
    |---|---|
    | `diverged` | The guard has marked the run. |
    | `nonfinite_parameters`, `nonfinite_moments`, `nonfinite_statistics` | The state holds NaN. |
    | `attention_logits` | They have passed 100, and have at least quadrupled. |
    | `activations` | A layer's results keep growing by orders of magnitude. |
    | `headroom` | An fp16 layer is within a factor of 4 of overflowing. |
    | `rising_loss`, `nonfinite_loss` | A loss has stayed well above its best, or is NaN. |
    | `frequent_spikes` | At least 3% of the latest batches were spikes. |
    | `loss_scale` | It keeps falling, is below 1, or seems not to be applied. |
    | `no_gradient`, `no_updates`, `rounded_updates` | Some weights stand still. |
    | `overflow`, `spike` | A step was dropped. `step` is that of the last one. |
    | `spikes_unseen` | `flush=` keeps `skip_spikes` from ever starting. |

    Args:
        state: As for `explain`.
        history: As for `explain`. The three kinds after those of NaN need the figures of
            `activation_stats` in it.

    Examples:
        >>> tx = gradjax.skip_nonfinite(optax.sgd(0.1))
        >>> _, state = tx.update({"w": jnp.nan}, tx.init({"w": 0.0}))
        >>> gradjax.findings(state)[0][:3]
        ('overflow', 1, ('w',))
    """
    checks.on_host("findings", state, _USE_METRICS)
    return list(_of_state(state, history).findings)


def explain(state: Tree, *, history: Any = None) -> str:
    """Says what is wrong with a run, where, and what to try. Call it on the host at any time.

    It looks at all that it is given. It tells when a step was last dropped and why, and finds
    parameters, moments and batch statistics that are not finite, 16-bit parameters that round
    their updates away, and groups that get no gradient. It names each state of a dict, and each
    member of a `vmap`. What matters most comes first, and a healthy run gets one or two lines.

    Large arrays are read where they lie. With several hosts, each reads only its own shards.

    Args:
        state: A `TrainState`, an optax state, an `nnx.Optimizer` or any tree that holds one, live
            or restored. Pass the model with it, as in `(model, optimizer)`, to have it looked at.
        history: What `plot_metrics` takes. With it, slow trouble is found too: a `"loss"` that has
            stayed well above its best, frequent spikes, a loss scale that keeps falling, and the
            growth that the figures of `activation_stats` show.

    Examples:
        >>> tx = gradjax.skip_nonfinite(optax.sgd(0.1))
        >>> print(gradjax.explain(tx.init(jnp.zeros(2))))
        No step has been dropped.
    """
    checks.on_host("explain", state, _USE_METRICS)
    return _of_state(state, history).text


def _of_state(state: Tree, history: Any) -> _Verdict:
    nodes = read(state)
    runs = list(outermost(nodes, _is_run))
    held = contents.held_in(state, nodes)
    has_model = any(own.role is not Role.MOMENT for own in held)
    if len(runs) == 1:
        return _of_run(runs[0], (), held, history, has_model)

    # A history, and a model that lies in no run's home, could belong to any of the runs.
    homes = [_home_of(run, runs) for run in runs]
    apart = [own for own in held if not any(_lies_in(own, home) for home in homes)]
    general = contents.not_finite(contents.by_member(apart, ())[()], pipelines=[], home=())
    if history is not None:
        series = History.of(history)
        general += trends.slow_trouble(series, Stages()) + trends.lost_losses(series)
    if not runs and not general:
        if history is not None:
            return _Verdict((), "The history shows no slow trouble.")
        raise ValueError(
            "state holds nothing that drops steps, so there is nothing to explain. Use "
            "gradjax.TrainState, gradjax.skip_nonfinite or gradjax.skip_spikes."
        )
    verdicts = {}
    for run, home in zip(runs, homes, strict=True):
        at_home = [own for own in held if _lies_in(own, home)]
        verdicts[name_of(home)] = _of_run(run, home, at_home, None, has_model)
    troubled = [name for name, verdict in verdicts.items() if verdict.gravity]
    troubled.sort(key=lambda name: -verdicts[name].gravity)
    texts = [finding.text for finding in general]
    if not troubled:
        routine = [f"In {name}: {x.text}" for name, x in verdicts.items() if x.text != _ALL_APPLIED]
        return _Verdict(tuple(general), "\n".join(texts + routine) or _ALL_APPLIED)
    sections = {name: verdict.headed(f"In {name}:") for name, verdict in verdicts.items()}
    found = general + [finding for name in troubled for finding in sections[name].findings]
    texts = [f"The trouble is in {' and '.join(troubled)}.", *texts]
    texts += [section.text for section in sections.values()]
    found.sort(key=lambda own: own.kind not in _FATAL)
    return _Verdict(tuple(found), "\n\n".join(texts))


def raise_if_diverged(state: Tree) -> None:
    """Raises `FloatingPointError`, with the text of `explain`, if the run is marked as diverged.

    Call it on the host. It waits for the device, so in a fast loop call it when you log.

    Args:
        state: A `TrainState`, the state of `skip_nonfinite`, a `LossScale` or any tree that holds
            one, live or restored.
    """
    checks.on_host("raise_if_diverged", state, _USE_METRICS)
    marking = list(filter(can_diverge, walk(read(state))))
    if not marking:
        raise ValueError(
            "state has no guard, so nothing marks divergence. Use gradjax.TrainState or "
            "gradjax.skip_nonfinite."
        )
    if any(_marks(node).any() for node in marking):
        raise FloatingPointError(explain(state))


def explain_counters(counters: Tree, nonfinite: dict[Path, np.ndarray]) -> str:
    """`explain` for a guard's state whose large arrays have stayed on the devices.

    `nonfinite` tells for each parameter whether it is not finite, with one flag for each member.
    """
    held = [
        Held(path, Role.PARAMETER, np.where(flags, np.nan, 1)) for path, flags in nonfinite.items()
    ]
    has_nonfinite = any(flags.any() for flags in nonfinite.values())
    return _of_run(read(counters)[0], (), held, None, has_model=has_nonfinite).text


def _is_run(node: Node) -> bool:
    """Whether the node is the state of something that can drop steps."""
    return node.kind.stage not in (None, "rounding") or node.is_a(LossScale)


def _marks(node: Node) -> np.ndarray:
    """Whether each member has diverged. Its shape is that of any `vmap` or `pmap` around it."""
    if can_diverge(node):
        return on_host(node.state.guard.diverged if node.kind.stage else node.state.hit_minimum)
    return np.zeros_like(on_host(min(jax.tree.leaves(node.source), key=np.ndim)), bool)


def _home_of(run: Node, runs: list[Node]) -> Path:
    """The largest part of the tree that holds this run and no other, and so may hold its model."""
    shared = max(shared_depth(run.path, other.path) for other in runs if other is not run)
    return run.path[: shared + 1]


def _lies_in(held: Held, home: Path) -> bool:
    return held.path[: len(home)] == home


def _of_run(run: Node, home: Path, held: list[Held], history: Any, has_model: bool) -> _Verdict:
    """The verdict on all members of a run. Those that agree, as replicas do, are told as one."""
    members = _marks(run).shape
    series = None if history is None else History.of(history, members)
    is_misplaced = can_diverge(run) and any(x.is_a(optax.MultiStepsState) for x in run.outer)
    alike = defaultdict(list)
    for member, own_held in contents.by_member(held, members).items():
        seen = read(run.source, path=run.path, view=functools.partial(_part_of, member))[0]
        own_series = series and dataclasses.replace(series, member=member)
        verdict = _of_member(seen, home, own_held, own_series, has_model)
        if verdict.gravity and is_misplaced:
            verdict = verdict.headed(_INSIDE_MULTI_STEPS)
        alike[verdict].append(member)
    troubled = sorted((own for own in alike if own.gravity), key=lambda own: -own.gravity)
    if len(alike) == 1 or not troubled:
        return max(alike, key=lambda own: own.text != _ALL_APPLIED)

    sections = [own.headed(f"In {_named(alike[own])}:") for own in troubled]
    texts = [section.text for section in sections[:_MOST_MEMBERS]]
    if rest := [member for own in troubled[_MOST_MEMBERS:] for member in alike[own]]:
        texts.append(f"There is trouble in {_named(sorted(rest))} too.")
    if healthy := sum(len(alike[own]) for own in alike if not own.gravity):
        texts.append(f"Nothing is wrong with the other {healthy} of {np.prod(members)}.")
    return _Verdict(sum((section.findings for section in sections), ()), "\n\n".join(texts))


def _part_of(member: tuple[int, ...], leaf: Any) -> np.ndarray:
    return on_host(leaf)[member[: np.ndim(leaf)]]


def _named(members: list[tuple[int, ...]]) -> str:
    indices = [str(member[0] if len(member) == 1 else member) for member in members]
    return f"member{'s' * (len(members) > 1)} {', '.join(indices)}"


def _of_member(
    run: Node, home: Path, held: list[Held], history: History | None, has_model: bool
) -> _Verdict:
    pipelines = list(pipelines_in([run]))
    stages = next((state for state in pipelines if state.guard), next(iter(pipelines), Stages()))
    loss_scale = next((node.state for node in walk([run]) if node.is_a(LossScale)), None)
    stages = stages._replace(loss_scale=loss_scale)
    guard = stages.guard
    if history is not None and guard is not None:
        history = dataclasses.replace(history, calls=int(guard.attempted_steps))
    has_diverged = any(_marks(node) for node in walk([run]) if can_diverge(node))
    nonfinite = contents.not_finite(held, pipelines, home)
    has_bad_weights = any(finding.kind in _OF_WEIGHTS for finding in nonfinite)
    slow = [] if history is None else trends.slow_trouble(history, stages)
    incidents = [incident for state in pipelines for incident in incidents_of(state, history)]
    incidents.sort(key=lambda incident: -(incident.step or 0))
    if slow or has_bad_weights:
        # Where a deeper cause is known, the advice on a single step would point away from it.
        incidents = [own._replace(text=own.text.splitlines()[0]) for own in incidents]

    found = [_divergence(stages)] if has_diverged else []
    found += nonfinite + slow + ([] if history is None else trends.lost_losses(history))
    found += incidents + contents.standing_still(held, run, home) + _on_the_scale(guard, loss_scale)
    lines = [finding.text for finding in found] or [_ALL_APPLIED]
    has_bad_forward_pass = (
        guard and guard.skipped_steps and guard.last_overflow.overflow_loss != LOSS_FINITE
    )
    if has_bad_forward_pass and not has_model:
        lines.append(
            "If your trainer writes batch statistics itself, that step may have spoiled them. To "
            "have them looked at, pass the model too: gradjax.explain((model, optimizer))."
        )
    if has_diverged and not has_bad_weights:
        lines.append("Once the cause is removed, gradjax.reset_guard(state) clears the mark.")
    if history is not None and ROLLED_BACK in history:
        lines.append("This leaves out the steps that a rollback has undone. See step.incidents.")
    if history is not None and not trends.loss_keys(history):
        lines.append("The history has no key 'loss', so a slow rise of the loss would go unseen.")
    return _Verdict(tuple(own for own in found if own.kind != ROUTINE), "\n".join(lines))


def _on_the_scale(guard: GuardState | None, loss_scale: LossScale | None) -> list[Finding]:
    if loss_scale is None:
        return []
    is_at_maximum = loss_scale.scale >= (loss_scale.max_loss_scale or np.inf)
    if loss_scale.scale < 1:
        text = (
            f"The loss scale is {loss_scale.scale:g}. Below 1 it makes small gradients vanish "
            "in fp16. Remove the cause of the overflows, and raise it again with "
            "gradjax.reset_guard(state, scale=2.0**15)."
        )
    elif guard and not guard.skipped_steps and is_at_maximum:
        text = (
            "The loss scale has reached its maximum without one overflow. Either nothing computes "
            "in fp16, or the scale is never applied: a trainer that takes its own gradients must "
            "use gradjax.value_and_grad, or scale_loss and unscale."
        )
    else:
        return []
    return [Finding("loss_scale", None, (), text)]


def _divergence(state: Stages) -> Finding:
    cause = "it was marked so at an earlier step, and the mark stays"
    start = None
    if state.guard and state.guard.consecutive_skips > 0 and (state.dropped or not state.applied):
        start = int(state.guard.attempted_steps - state.guard.consecutive_skips + 1)
        cause = (
            f"{state.guard.consecutive_skips} steps in a row were dropped, or more with only a few "
            "good ones between them (max_consecutive_skips)"
        )
    if state.loss_scale is not None and state.loss_scale.hit_minimum:
        minimum = state.loss_scale.min_loss_scale
        cause = "the loss scale fell to its minimum" + (f" of {minimum:g}" if minimum else "")
    return Finding("diverged", start, (), f"Training diverged: {cause}.")
