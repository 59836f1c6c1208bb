"""The pipeline as the docs describe it, one call at a time, in float64 NumPy."""

import collections
import dataclasses

import numpy as np

RATE, MOMENTUM, MAX_NORM = 0.25, 0.5, 3.0
WINDOW, DEVIATIONS = 10, 8.0
EVERY = 3
SCALE, SCALE_WINDOW = 256.0, 4


def lr_multiplier(calls):
    return 1 / (1 + calls / 16)


@dataclasses.dataclass
class Model:
    """`stages` holds the names of the wrappers. `metrics` is what the last call should report."""

    stages: set
    robust: bool
    streak: int = 0
    momentum: float = 0.0
    batch: list = dataclasses.field(default_factory=list)
    accepted_calls: int = 0
    last_weight: float = 0.0
    clean_steps: int = 0
    metrics: dict = dataclasses.field(default_factory=dict)

    def __post_init__(self):
        self.gathers = bool(self.stages & {"accumulate", "adaptive_batch"})
        self.norms = collections.deque(maxlen=WINDOW)
        self.losses = collections.deque(maxlen=WINDOW)
        if "skip_nonfinite" in self.stages:
            self.metrics |= {"skipped_steps": 0, "loss_scale": SCALE}
        if "skip_spikes" in self.stages:
            self.metrics["spikes"] = 0

    def call(self, grad, loss, weight, flush):
        """The change of the weights."""
        is_finite = bool(np.isfinite(grad).all())
        if is_finite:
            self.batch.append((grad, loss, weight))
            self.accepted_calls += 1
        is_full = bool(self.batch) and (not self.gathers or flush or len(self.batch) == EVERY)
        change, is_spike = self.end_batch(flush) if is_full else (0.0, False)
        if self.gathers:
            self.metrics["updated"] = is_full and not is_spike
        if self.gathers or self.stages & {"skip_nonfinite", "skip_spikes"}:
            self.metrics["dropped"] = is_spike or not is_finite
        if "skip_nonfinite" in self.stages:
            self.guard(is_finite, is_full)
        elif "skip_spikes" in self.stages and not self.gathers:
            self.metrics["spikes"] += not is_finite
            if not is_finite:
                for key in ("grad_norm/w", "skip_threshold", "loss_threshold"):
                    self.metrics.pop(key, None)
        return change

    def guard(self, is_finite, is_full):
        """The loss scale follows fairseq's rule, and counts batches."""
        self.metrics["skipped"] = not is_finite
        self.metrics["skipped_steps"] += not is_finite
        self.clean_steps = self.clean_steps + is_full if is_finite else 0
        if not is_finite:
            self.metrics["loss_scale"] /= 2
        if self.clean_steps == SCALE_WINDOW:
            self.metrics["loss_scale"] *= 2
            self.clean_steps = 0

    def end_batch(self, flush):
        """The change of the weights, and whether the batch is a spike."""
        grads, losses, weights = zip(*self.batch, strict=True)
        self.batch = []
        grad = np.average(grads, 0, weights)
        loss = np.average(losses, 0, weights)
        norm = np.linalg.norm(grad)
        if "track_layers" in self.stages:
            self.metrics["grad_norm/w"] = norm
        shortfall = 1.0
        if self.gathers:
            self.metrics |= {"batch_loss": loss}
            in_calls, in_weight = EVERY / len(grads), self.last_weight / sum(weights)
            if flush and (in_calls > 1 or in_weight > 1.1):
                shortfall = max(in_calls, in_weight)
        if "skip_spikes" in self.stages and self.is_spike(norm, loss, shortfall):
            self.metrics["spikes"] += 1
            return 0.0, True

        self.metrics["clip_factor"] = min(1, MAX_NORM / norm)
        self.momentum = MOMENTUM * self.momentum + self.metrics["clip_factor"] * grad
        if self.gathers:
            self.metrics["batch_size"] = self.last_weight = sum(weights)
        factor = 1.0
        if "adaptive_batch" in self.stages:
            factor = np.sqrt(len(grads) / EVERY) * lr_multiplier(self.accepted_calls)
        return -RATE * factor * self.momentum, False

    def is_spike(self, norm, loss, shortfall):
        limits = [np.inf, np.inf]
        if len(self.norms) >= WINDOW // 2:
            rise = np.sqrt(shortfall)
            limits = [
                rise * (np.mean(self.norms) + DEVIATIONS * np.std(self.norms, ddof=1)),
                np.mean(self.losses) + rise * DEVIATIONS * np.std(self.losses, ddof=1),
            ]
            self.metrics |= {"skip_threshold": limits[0], "loss_threshold": limits[1]}
        is_spike = bool(norm > limits[0] or loss > limits[1])
        if shortfall == 1:
            self.streak = self.streak + 1 if is_spike else 0
            for window, value, limit in zip(
                (self.norms, self.losses), (norm, loss), limits, strict=True
            ):
                if self.robust and self.streak >= WINDOW // 5:
                    window.extend([value] * (WINDOW // 5))
                elif self.robust and is_spike:
                    window.append(min(value, max(limit, 1.1 * np.mean(window))))
                else:
                    window.append(value)
        return is_spike

    def forget_stale_metrics(self):
        """The loss of a batch is compared only on the call that ends it."""
        self.metrics.pop("batch_loss", None)
