"""Checks that `check_numerics` finds no fault in the step of any example.

`python -m tests.numerics.example_steps` checks them all, and downloads distilgpt2 for one.
"""

import contextlib
import functools
import importlib.util
import inspect
import sys
import tempfile
from unittest import mock

import jax
from flax import nnx

import gradjax
from tests.helpers import ROOT

SMALL = "--steps 20 --width 16 --layers 1 --context 8 --batch-size 16"
# The example, its flags, and the name of its step.
RUNS = [
    ("adaptive_batch", "--sequences 64 --batch-sizes 16 --fractions 4 --layers 1", "train_on"),
    ("balance_losses", "--steps 3", "train_steps"),
    ("critical_batch_size", "--quick", "advance"),
    ("finetune_gpt2", "--context 16", "train_step"),
    ("finetune_gpt2", "--context 16 --lora 2 --precision bf16", "train_step"),
    ("port_from_torch", "", "train_step"),
    ("survive_spikes", "--steps 20 --layers 1", "grad_fn"),
    ("survive_spikes", "--steps 20 --layers 1", "apply_gradients"),
    ("train_lm", f"{SMALL} --precision fp16", "train_step"),
    ("train_lm", f"{SMALL} --precision fp8 --parallel fsdp --track-layers", "train_step"),
    ("train_lm", f"{SMALL} --precision bf16 --adaptive-batch --microbatches 2", "train_step"),
    ("train_moe", "--steps 20", "train_step"),
    ("train_pmap", None, "train_step"),
]


class Called(Exception):
    """Carries a step and its arguments out of the example."""


def first_call(example, flags, name):
    """Runs an example until it calls its step. Returns the step and its arguments."""

    def intercepting(transform):
        def wrap(function=None, **options):
            if function is None:
                return functools.partial(wrap, **options)
            step = transform(function, **options)

            def stop(*args, **kwargs):
                raise Called(step, args, kwargs)

            return stop if inspect.isfunction(function) and function.__name__ == name else step

        return wrap

    with contextlib.ExitStack() as stack:
        for owner, transform in [(jax, "jit"), (jax, "pmap"), (nnx, "jit")]:
            replacement = intercepting(getattr(owner, transform))
            stack.enter_context(mock.patch.object(owner, transform, replacement))
        stack.enter_context(contextlib.chdir(stack.enter_context(tempfile.TemporaryDirectory())))
        # A fresh copy of the module, since some steps are decorated when it is imported.
        spec = importlib.util.find_spec(example)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        try:
            module.main(*([] if flags is None else [flags.split()]))
        except Called as call:
            return call.args
    raise AssertionError(f"{example} never calls {name}.")


def check(example, flags, name):
    step, args, kwargs = first_call(example, flags, name)
    if name == "train_on":
        # Its first argument is static. A fraction selects the adaptive batch.
        step, args = functools.partial(step, 4.0), args[1:]
    return gradjax.check_numerics(step)(*args, **kwargs)


def main():
    jax.config.update("jax_num_cpu_devices", 4)
    sys.path.insert(0, str(ROOT / "examples"))
    are_healthy = []
    for run in RUNS:
        report = check(*run)
        are_healthy.append(report.origin is None)
        print(*run, "\n", str(report).partition("\n\nThe lines")[0], flush=True)
    return all(are_healthy)


if __name__ == "__main__":
    sys.exit(not main())
