"""Tunix's `PeftTrainer`, on a mesh of four devices and with its own checkpoints."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from tunix.sft.peft_trainer import PeftTrainer, TrainingConfig

import gradjax
from tests.helpers import close, mesh_of, place
from tests.monitoring import Log, stopped
from tests.trainers import scenario
from tests.trainers.scenario import DIVERGING, FEATURES, INPUTS, SAVED_STEP, STEPS, TARGETS

# Tunix finds its mesh in a kind of scope that JAX deprecates, and calls an old name of optax.
pytestmark = [
    pytest.mark.filterwarnings("ignore:`with mesh.` context manager"),
    pytest.mark.filterwarnings("ignore:optax.global_norm is deprecated"),
]


@pytest.fixture(autouse=True)
def _on_a_mesh():
    with mesh_of(fsdp=4):
        yield


def model():
    def zeros(key, shape, dtype):
        return place(jnp.zeros(shape, dtype), mesh_of(fsdp=4), jax.P())

    return nnx.Linear(FEATURES, 1, use_bias=False, kernel_init=zeros, rngs=nnx.Rngs(0))


def config(folder=None, **options):
    root = folder and str(folder)
    return TrainingConfig(eval_every_n_steps=STEPS, checkpoint_root_directory=root, **options)


def train(trainer, targets, steps=STEPS, pieces=1):
    """A trainer that has restored a checkpoint leaves out the batches that it has seen."""
    x, y = (own[:steps].reshape(steps * pieces, -1, own.shape[-1]) for own in (INPUTS, targets))
    trainer.with_loss_fn(lambda model, x, y: jnp.mean((model(x) - y) ** 2))
    trainer.train([{"x": x, "y": y} for x, y in zip(x, y, strict=True)])
    return trainer.model.kernel[...]


@pytest.mark.parametrize("pieces", [1, 2])
def test_a_nan_a_spike_and_a_checkpoint(pieces, tmp_path):
    log = Log()
    for steps in (SAVED_STEP, STEPS):
        options = config(tmp_path, gradient_accumulation_steps=pieces)
        trainer = PeftTrainer(model(), scenario.monitored(log), options)
        weights = train(trainer, TARGETS, steps, pieces)
    scenario.check(weights, log)


def test_a_divergence_ends_the_training():
    with stopped(scenario.END):
        train(PeftTrainer(model(), scenario.monitored(Log()), config()), DIVERGING)


def test_a_checkpoint_of_plain_optax_goes_on_under_gradjax(tmp_path):
    log, targets = Log(), scenario.CLEAN.copy()
    targets[5] = jnp.nan
    train(PeftTrainer(model(), scenario.PLAIN, config(tmp_path)), targets, steps=4)

    names = scenario.from_the_page(
        "PeftTrainer",
        model=model(),
        adamw=scenario.PLAIN,
        tx=scenario.monitored(log),
        config=config(tmp_path),
        PeftTrainer=PeftTrainer,
        nnx=nnx,
        gradjax=gradjax,
    )
    assert not names["report"].dropped
    train(names["trainer"], targets, steps=8)
    weights = train(PeftTrainer(model(), scenario.monitored(log), config(tmp_path)), targets)
    close(weights, scenario.expected(targets, dropped=[6])[0])
    assert log.steps("dropped") == [6]
    assert log.steps() == [5, 6, 10]
