"""Stops a run of one random chain, adopts it into another, and goes on with donated states.

The expected result is a continuation by hand in float64. For more draws than the tests make:

    python -m tests.training.random_adoptions 0 500
"""

import collections
import dataclasses
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import serialization
from flax.training import train_state

import gradjax
from tests.helpers import close

RATE, MOMENTUM, B1, B2, MAX_NORM = 0.1, 0.7, 0.8, 0.9, 1.5
LEAVES = ("body", "head")
# The label of each leaf.
LAYOUTS = {
    "whole": dict.fromkeys(LEAVES),
    "one label": dict.fromkeys(LEAVES, "b"),
    "split": {"body": "a", "head": "b"},
    "frozen body": {"body": "frozen", "head": "b"},
}
OPTIMIZERS = {
    "adam": optax.scale_by_adam(B1, B2),
    "momentum": optax.trace(MOMENTUM),
    "sgd": optax.identity(),
}
WRAPPERS = [gradjax.master_weights, gradjax.skip_spikes, gradjax.track_layers]


def schedule(count):
    return 1 / (1 + 0.3 * count)


class Chain(NamedTuple):
    optimizer: str
    layout: str
    clips: bool
    gatherer: str | None
    every: int
    schedule_place: str | None
    wrappers: list
    container: str

    @classmethod
    def drawn(cls, rng, like=None):
        def one_of(*choices):
            return choices[rng.integers(len(choices))]

        gatherer = one_of(None, "accumulate", "accumulate", "MultiSteps", "adaptive_batch")
        places = [None, "in each label", "inside", *["outside"] * bool(gatherer)]
        wrappers = [wrap for wrap in WRAPPERS if rng.random() < 0.25]
        place = one_of(*places, *["lr_multiplier"] * 2 * (gatherer == "adaptive_batch"))
        # A gradjax.TrainState refuses a wrapper inside a chain or inside MultiSteps.
        is_hidden = place == "outside" or (gatherer == "MultiSteps" and wrappers)
        return cls(
            optimizer=one_of("adam", *OPTIMIZERS, *[like.optimizer] * 12 if like else []),
            layout=one_of("whole", *LAYOUTS),
            clips=one_of(False, True),
            gatherer=gatherer,
            every=one_of(2, 3, 4) if gatherer else 1,
            schedule_place=place,
            wrappers=wrappers,
            container=one_of("flax", "dict", *["gradjax"] * (not is_hidden)),
        )

    @property
    def labels(self):
        return {leaf: label for leaf, label in LAYOUTS[self.layout].items() if label != "frozen"}

    @property
    def has_optax_schedule(self):
        return self.schedule_place not in (None, "lr_multiplier")

    def transform(self, names):
        def scheduled(place):
            return [optax.scale_by_schedule(schedule)] * (self.schedule_place == place)

        tx = optax.chain(
            OPTIMIZERS[self.optimizer], optax.scale(-RATE), *scheduled("in each label")
        )
        if self.layout != "whole":
            labels = {names[leaf]: label for leaf, label in LAYOUTS[self.layout].items()}
            parts = {own: optax.set_to_zero() if own == "frozen" else tx for own in labels.values()}
            tx = optax.partition(parts, labels)
        clip = [gradjax.clip_by_global_norm(MAX_NORM)] * self.clips
        tx = optax.chain(*clip, tx, *scheduled("inside"))
        for wrap in self.wrappers:
            tx = wrap(tx)
        if self.gatherer == "accumulate":
            tx = gradjax.accumulate(tx, self.every)
        elif self.gatherer == "MultiSteps":
            tx = optax.MultiSteps(tx, self.every).gradient_transformation()
        elif self.gatherer == "adaptive_batch":
            multiplier = schedule if self.schedule_place == "lr_multiplier" else None
            sizes = {"min_every": self.every, "max_every": self.every}
            tx = gradjax.adaptive_batch(tx, **sizes, lr_multiplier=multiplier)
        return optax.chain(tx, *scheduled("outside")) if scheduled("outside") else tx

    def state_and_step(self, params, names):
        def named(tree):
            return {names[leaf]: jnp.array(array, jnp.float32) for leaf, array in tree.items()}

        def step(state, grads):
            if self.container != "dict":
                return state.apply_gradients(grads=named(grads))
            updates, opt_state = tx.update(named(grads), state["opt_state"], state["params"])
            return {"params": optax.apply_updates(state["params"], updates), "opt_state": opt_state}

        tx = self.transform(names)
        if self.container == "dict":
            state = {"params": named(params), "opt_state": tx.init(named(params))}
        else:
            cls = gradjax.TrainState if self.container == "gradjax" else train_state.TrainState
            state = cls.create(apply_fn=None, params=named(params), tx=tx)
        return state, jax.jit(step, donate_argnums=0)


@dataclasses.dataclass
class ByHand:
    """A run in float64. Moments and counts are by leaf, and a missing one is 0."""

    params: dict
    calls: int = 0
    updates: int = 0
    batch: list = dataclasses.field(default_factory=list)
    moments: dict = dataclasses.field(default_factory=dict)
    ages: dict = dataclasses.field(default_factory=dict)
    counts: dict = dataclasses.field(default_factory=dict)

    def call(self, chain, grads):
        self.calls += 1
        self.batch.append(grads)
        is_full = len(self.batch) >= chain.every
        if is_full:
            self.update(chain)
        if is_full or chain.schedule_place == "outside":
            self.counts = {leaf: self.counts.get(leaf, 0) + 1 for leaf in LEAVES}

    def update(self, chain):
        mean = {leaf: np.mean([grads[leaf] for grads in self.batch], 0) for leaf in LEAVES}
        norm = np.linalg.norm(np.concatenate(list(mean.values())))
        for leaf in chain.labels:
            grad = mean[leaf] * (min(1, MAX_NORM / norm) if chain.clips else 1)
            rate = RATE * schedule(self.counts.get(leaf, 0)) if chain.has_optax_schedule else RATE
            rate *= schedule(self.calls) if chain.schedule_place == "lr_multiplier" else 1
            self.params[leaf] = self.params[leaf] - rate * self.direction(chain, leaf, grad)
        self.updates += 1
        self.batch = []

    def direction(self, chain, leaf, grad):
        first, second = self.moments.get(leaf, (0, 0))
        age = self.ages[leaf] = self.ages.get(leaf, 0) + 1
        if chain.optimizer != "adam":
            self.moments[leaf] = grad + MOMENTUM * first * (chain.optimizer == "momentum"), 0
            return self.moments[leaf][0]
        first, second = B1 * first + (1 - B1) * grad, B2 * second + (1 - B2) * grad**2
        self.moments[leaf] = first, second
        return first / (1 - B1**age) / (np.sqrt(second / (1 - B2**age)) + 1e-8)

    def change(self, old, new):
        """Goes on under another chain, with all that has a place there."""
        kept = old.labels.keys() & new.labels if old.optimizer == new.optimizer else set()
        self.moments = {leaf: self.moments[leaf] for leaf in kept & self.moments.keys()}
        # The leaves under one label share its count.
        shares_a_count = {
            leaf for leaf in new.labels if new.labels[leaf] in map(new.labels.get, kept)
        }
        self.ages = dict.fromkeys(shares_a_count, self.updates)

        is_inside = new.gatherer and new.schedule_place != "outside"
        in_new_unit = self.updates if is_inside else self.calls
        without_source = in_new_unit if old.gatherer == "adaptive_batch" else 0
        count = self.counts.get("head", 0) if not (old.gatherer and new.gatherer) else in_new_unit
        self.counts = dict.fromkeys(LEAVES, count if old.has_optax_schedule else without_source)
        is_by_label = old.schedule_place == new.schedule_place == "in each label"
        if is_by_label and (old.layout, new.layout) == ("frozen body", "split"):
            self.counts["body"] = without_source


def loses_something(old, new):
    """Whether a moment or a schedule's count has no place in the new chain."""
    is_frozen = bool(old.labels.keys() - new.labels.keys())
    loses_moments = old.optimizer != "sgd" and (old.optimizer != new.optimizer or is_frozen)
    is_by_label = old.schedule_place == new.schedule_place == "in each label"
    loses_a_label = is_by_label and old.layout == "split" and new.layout != "whole"
    return loses_moments or loses_a_label or (old.has_optax_schedule and not new.has_optax_schedule)


def outcome(seed):
    """Checks one draw, and says in a few words how it ended."""
    rng = np.random.default_rng(seed)
    old = Chain.drawn(rng)
    new = Chain.drawn(rng, like=old)
    stop, allow_dropped, is_restored, is_renamed = rng.integers([12, 2, 2, 2]).tolist()
    start, blank, *grads = [{leaf: rng.normal(size=3) for leaf in LEAVES} for _ in range(stop + 10)]
    old_names = {leaf: leaf for leaf in LEAVES}
    # The new names are in the other order.
    names = {"body": "trunk", "head": "output"} if is_renamed else old_names

    def rename(saved, fresh):
        return {names[leaf]: saved[leaf] for leaf in LEAVES}

    by_hand = ByHand(dict(start))
    state, step = old.state_and_step(start, old_names)
    for own in grads[:stop]:
        state = step(state, own)
        by_hand.call(old, own)
    fresh, step = new.state_and_step(blank, names)
    saved = jax.device_get(serialization.to_state_dict(state)) if is_restored else state
    by_hand.change(old, new)
    is_unfrozen = "body" in new.labels and "body" not in old.labels
    is_young = is_unfrozen and new.optimizer == "adam" and by_hand.ages.get("body", 0) > 0
    options = {"allow_dropped": bool(allow_dropped), "convert": rename if is_renamed else None}
    try:
        state, report = gradjax.adopt(fresh, saved, **options)
    except ValueError as error:
        if "does not tell how many" in str(error):
            assert (old.gatherer, old.container) == ("MultiSteps", "dict")
            return "raised for calls that are unknown"
        losses = {
            "has no place": loses_something(old, new),
            "start afresh": is_young,
            "open batch": by_hand.batch and new.gatherer in (None, "MultiSteps"),
        }
        assert not allow_dropped
        assert any(is_real and words in str(error) for words, is_real in losses.items())
        return "raised for a real loss"
    assert (f"moments of {names['body']} start afresh" in str(report)) == is_young

    result = "equal"
    if "Dropped parameters, moments or schedules" in str(report):
        assert allow_dropped and loses_something(old, new)
        result = "equal but for a reported loss"
    if "was dropped, so its gradients are not applied" in str(report):
        assert by_hand.batch and new.gatherer in (None, "MultiSteps")
        by_hand.batch = []
        result = "equal but for a reported loss"
    if new.gatherer == "MultiSteps" and len(by_hand.batch) >= new.every:
        assert f"waits for more than {len(by_hand.batch)}" in str(report)
        return "reported that MultiSteps may lose its batch"
    if "accepted_calls starts at 0" in str(report):
        assert (old.gatherer, old.container, old.schedule_place) == (None, "dict", None)
        by_hand.calls = 0
        result = "equal but for a reported loss"

    for own in grads[stop:]:
        state = step(state, own)
        by_hand.call(new, own)
    params = state["params"] if new.container == "dict" else state.params
    close(params, rename(by_hand.params, None), 1e-5, 1e-5)
    return result


if __name__ == "__main__":
    outcomes = collections.Counter()
    for seed in range(*map(int, sys.argv[1:])):
        try:
            outcomes[outcome(seed)] += 1
        except Exception as error:
            outcomes["FAILED"] += 1
            print(f"Seed {seed}: {type(error).__name__} {error}", flush=True)
        if seed % 20 == 0:
            jax.clear_caches()
    print(*(f"{count:4} {name}" for name, count in outcomes.most_common()), sep="\n")
    sys.exit("FAILED" in outcomes)
