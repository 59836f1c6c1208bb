"""Walks through a jaxpr and into its calls, loops, branches and maps, one operation at a time."""

import collections
import contextlib
import dataclasses
import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal
from jax.sharding import PartitionSpec as P

from gradjax.core.jaxprs import CALLS, apply, bodies, evaluate, manual_axes, opened, scan_counts
from gradjax.reporting.numerics.execution import Devices, Operation, auto_mesh, held
from gradjax.reporting.numerics.ledger import Ledger
from gradjax.reporting.numerics.primitives import IDENTITIES, PRINTS
from gradjax.reporting.numerics.program import Program
from gradjax.reporting.numerics.sites import Site, Source
from gradjax.reporting.numerics.values import Routes, Value

# After so many iterations, the body of a `while` runs as one program until it makes a new fault.
_EXACT_ITERATIONS = 20
_row = functools.partial(lax.dynamic_index_in_dim, keepdims=False)


class _CheckFailedError(Exception):
    """The program has raised an error of its own, so nothing after it can be run."""


def replay(program: Program) -> tuple[Ledger, list[Value]]:
    """Runs the program. Returns the record of the run, and its results unless a check failed."""
    ledger = Ledger()
    interpreter = _Interpreter(ledger, program)
    with (
        contextlib.suppress(_CheckFailedError),
        jax.set_mesh(None),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.transfer_guard("allow"),
        np.errstate(all="ignore"),
    ):
        # After an overflow the guard holds the norm of that call, which is no fault of this one.
        arguments = [
            ledger.constant(held(leaf.array), Site(owner="gradjax"))
            if leaf.is_in_guard
            else ledger.argument(held(leaf.array), leaf.path, leaf.is_parameter)
            for leaf in program.leaves
        ]
        return ledger, interpreter.run(program.jaxpr, arguments, Site())
    return ledger, []


class _Interpreter:
    """Each method takes a list of operands, and empties it so that dead arrays are freed."""

    def __init__(self, ledger: Ledger, program: Program) -> None:
        self.ledger = ledger
        self._iterations: collections.Counter[Any] = collections.Counter()
        # The faults behind the conditions of the branches that are being run.
        self._tested: Routes = {}
        self._devices = program.devices
        self._is_on_one_device = len(program.devices) == jax.device_count()
        self._plan = functools.cache(_plan)
        self._rules = {
            "scan": self._scan,
            "while": self._while,
            "cond": self._cond,
            "shard_map": self._shard_map,
        }

    def run(self, closed: Any, operands: list[Value], outer: Site) -> list[Value]:
        """The results of a jaxpr."""
        jaxpr, constants = opened(closed)
        sources, last_uses = self._plan(jaxpr)
        known = dict(zip(jaxpr.invars, operands, strict=True))
        operands.clear()
        for variable, array in zip(jaxpr.constvars, constants, strict=True):
            known[variable] = self._constant(array, variable, outer)

        def read(atom: Any, site: Site) -> Value:
            if isinstance(atom, Literal):
                return self._constant(atom.val, atom, site)
            return known[atom]

        first: Any = None
        for index, (equation, source) in enumerate(zip(jaxpr.eqns, sources, strict=True)):
            first = first if index and source.call == first.call else source
            site = outer.of(source, first)
            inputs = [read(atom, site) for atom in equation.invars]
            for atom in equation.invars:
                if not isinstance(atom, Literal) and last_uses[atom] == index:
                    known.pop(atom, None)
            results = zip(equation.outvars, self._equation(equation, inputs, site), strict=True)
            known.update((variable, value) for variable, value in results if variable in last_uses)
        return [read(atom, outer) for atom in jaxpr.outvars]

    def _constant(self, array: Any, atom: Any, site: Site) -> Value:
        array = held(array) if isinstance(array, Array) else np.asarray(array, atom.aval.dtype)
        if site.devices.shape:
            broadcast = np.broadcast_to if isinstance(array, np.ndarray) else jnp.broadcast_to
            array = broadcast(array, site.devices.shape + array.shape)
        return self.ledger.constant(array, site)

    def _equation(self, equation: Any, operands: list[Value], site: Site) -> list[Value]:
        name = equation.primitive.name
        if name in self._rules and equation.params.get("length") != 0:
            return self._rules[name](equation, operands, site.inside(equation))
        if name in CALLS:
            self.ledger.note_call(operands, site)
            return self.run(bodies(equation)[0], operands, site.inside(equation))
        if name in IDENTITIES:
            return operands
        if name in PRINTS:
            return []
        try:
            if name == "check":
                return apply(equation, [jnp.asarray(operand.array) for operand in operands])
            return self.ledger.run(Operation.of(equation, site.devices), operands, site)
        except Exception as error:
            if name != "check" and "callback" not in str(error).lower():
                error.add_note(f"check_numerics was running the operation {name} at {site.line}.")
                raise
            if name != "check" and "callback" not in name:
                # The check is inside a library's own primitive, such as the solve of lineax.
                opened_up = functools.partial(equation.primitive.impl, **equation.params)
                body = jax.make_jaxpr(opened_up)(*(operand.array for operand in operands))
                if equation.primitive not in [inner.primitive for inner in body.eqns]:
                    return self.run(body, operands, site)
            for routes in (self._tested, *(x.faults | x.tested for x in operands)):
                self.ledger.steering |= routes
            self.ledger.failure = str(error), site
            raise _CheckFailedError from error

    def _step(self, name: str, function: Any, operands: list[Value], site: Site) -> Value:
        """Runs one of the interpreter's own operations."""
        return self.ledger.run(Operation(name, function, (), site.devices), operands, site)[0]

    def _scan(self, equation: Any, operands: list[Value], site: Site) -> list[Value]:
        fixed, carried = scan_counts(equation)
        constants = operands[:fixed]
        carry = operands[fixed : fixed + carried]
        stacks = operands[fixed + carried :]
        operands.clear()
        # The backward pass reverses a scan, so the index of a row is the same in both passes.
        direction = -1 if equation.params["reverse"] else 1
        columns: list[list[Value]] = [[] for _ in equation.outvars[carried:]]
        for index in range(equation.params["length"])[::direction]:
            position = Value(np.full(site.devices.shape, index, np.int32))
            inputs = constants + carry
            inputs += [self._step("row", _row, [stack, position], site) for stack in stacks]
            carry.clear()
            carry = self.run(equation.params["jaxpr"], inputs, site.in_iteration(index))
            for column in reversed(columns):
                column.append(carry.pop())
        stacks.clear()
        while columns:
            carry.append(self._step("stack", _stack, columns.pop(0)[::direction], site))
        return carry

    def _while(self, equation: Any, operands: list[Value], site: Site) -> list[Value]:
        params = equation.params
        for_test = operands[: params["cond_nconsts"]]
        for_body = operands[len(for_test) : len(for_test) + params["body_nconsts"]]
        carry = operands[len(for_test) + len(for_body) :]
        operands.clear()
        for index in itertools.count():
            here = site.in_iteration(index)
            (goes_on,) = self.run(params["cond_jaxpr"], for_test + carry, here)
            if not np.any(goes_on.array):
                break
            advanced = self._at_once(params["body_jaxpr"], for_body, carry, site)
            advanced = advanced or self.run(params["body_jaxpr"], for_body + carry, here)
            carry = self._where(goes_on.array, advanced, carry, site)
        nans = {fault for value in carry for fault in value.faults if np.isnan(fault.value)}
        self.ledger.steering |= {fault: goes_on.tested[fault] for fault in nans & {*goes_on.tested}}
        return carry

    def _at_once(
        self, body: Any, fixed: list[Value], carry: list[Value], site: Site
    ) -> list[Value]:
        """The next carry of a long loop, or nothing if that iteration needs a closer look."""
        self._iterations[body] += 1
        is_plain = not body.effects and not site.devices.shape and self._is_on_one_device
        if self._iterations[body] <= _EXACT_ITERATIONS or not is_plain:
            return []
        iteration = Operation("body", _iteration, (("body", body),), site.devices)
        try:
            pairs = list(zip(carry, iteration([x.array for x in fixed + carry]), strict=True))
        except (jax.errors.JaxRuntimeError, ValueError):
            return []  # A check in the body has failed.
        if any(old.is_float and (old.bad() != Value(new).bad()).any() for old, new in pairs):
            return []
        return [dataclasses.replace(old, array=new, is_constant=False) for old, new in pairs]

    def _cond(self, equation: Any, operands: list[Value], site: Site) -> list[Value]:
        branches = equation.params["branches"]
        outer_tested = self._tested
        self._tested = outer_tested | operands[0].tested
        chosen = np.clip(np.asarray(operands.pop(0).array), 0, len(branches) - 1)
        first, *others = np.unique(chosen)
        results = self.run(branches[first], list(operands) if others else operands, site)
        for index in others:
            own = self.run(branches[index], list(operands), site)
            results = self._where(chosen == index, own, results, site)
        self._tested = outer_tested
        return results

    def _where(self, flags: Any, new: list[Value], old: list[Value], site: Site) -> list[Value]:
        """Under `vmap` or `shard_map`, some members may take a branch that the others do not."""
        if np.all(flags):
            return new
        pairs = zip(old, new, strict=True)
        return [self._step("select_n", _select, [Value(flags), *pair], site) for pair in pairs]

    def _shard_map(self, equation: Any, operands: list[Value], site: Site) -> list[Value]:
        params = equation.params
        outer = site.devices.levels
        mesh = site.devices.mesh or auto_mesh(params["mesh"], self._devices)
        devices = Devices(mesh, (*outer, manual_axes(equation)))
        if any(spec.unreduced or spec.reduced for spec in params["in_specs"] + params["out_specs"]):
            raise ValueError(
                "check_numerics cannot replay a shard_map whose specs are reduced or unreduced. "
                "Check the step with plain specs."
            )

        def cross(value: Value, spec: P, inwards: bool) -> Value:
            specs = (P(*outer, *spec), P(*devices.levels))
            function = jnp.expand_dims if inwards else jnp.squeeze
            specs = specs if inwards else specs[::-1]
            operation = Operation("shard", function, (("axis", len(outer)),), devices, specs)
            return self.ledger.run(operation, [value], site)[0]

        inputs = [cross(operands.pop(0), spec, True) for spec in params["in_specs"]]
        results = self.run(params["jaxpr"], inputs, dataclasses.replace(site, devices=devices))
        return [cross(results.pop(0), spec, False) for spec in params["out_specs"]]


def _plan(jaxpr: Any) -> tuple[list[Source], dict[Any, int]]:
    """The source of each equation, and the index of the last one that reads each variable."""
    readers = enumerate([*(equation.invars for equation in jaxpr.eqns), jaxpr.outvars])
    last_uses = {x: index for index, atoms in readers for x in atoms if not isinstance(x, Literal)}
    if any(isinstance(variable.aval, jax.ref.AbstractRef) for variable in last_uses):
        raise ValueError(
            "check_numerics cannot follow values through a jax.Ref. Check a function that "
            "takes and returns arrays, such as jax.value_and_grad(loss_fn)."
        )
    return [Source(equation) for equation in jaxpr.eqns], last_uses


def _iteration(*inputs: Array, body: Any) -> list[Array]:
    return evaluate(body, inputs, apply)


def _stack(*rows: Array) -> Array:
    return jnp.stack(rows)


def _select(flags: Array, old: Array, new: Array) -> Array:
    return lax.select(lax.broadcast_in_dim(flags, new.shape, tuple(range(flags.ndim))), new, old)
