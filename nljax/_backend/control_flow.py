"""Batching rules for branches and loops, with the batch axis last.

Unlike `jax.vmap`, they track which lanes are `active`. No loop waits for an inactive lane, and code
that holds a loop runs only if some lane is active, so a condition still guards what it encloses.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn
from jaxtyping import Array, Bool

from nljax._backend.analysis import analyze_value
from nljax._backend.rules import ensure_batched, get_axis_size, is_batched

Active = Bool[Array, " R"] | None
"""The lanes whose results will be used; None for all."""

Evaluate = Callable[[Jaxpr, Sequence[Any], Active], list[Any]]

_STEPS_PER_GATHER = 3
"""Fewer steps do not repay gathering the lanes, and more are wasted on those that finish."""

_COMPACTION_FACTOR, _MIN_LANES = 4, 16
"""An uneven loop works on a quarter of the lanes at a time, but on enough to fill a vector."""


def batch_cond(evaluate: Evaluate, eqn: JaxprEqn, operands: list[Any], active: Active) -> Any:
    (index, *arguments), axis_size = operands, get_axis_size(eqn, operands)
    branches = eqn.params["branches"]
    if eqn.params.get("branches_platforms"):
        return None

    def run_branch(branch: Jaxpr, active: Active) -> list[Array]:
        pairs = zip(eqn.outvars, evaluate(branch, arguments, active), strict=True)
        return [ensure_batched(*pair, axis_size) for pair in pairs]

    if not jnp.ndim(index):
        return lax.switch(index, [functools.partial(run_branch, b, active) for b in branches])

    def merge_branch(branch: Jaxpr, taken: Array, others: list[Array]) -> list[Array]:
        return _select_lanes(taken, run_branch(branch, taken), others)

    # The first branch is computed for every lane, unless it could loop.
    unguarded_count = int(not analyze_value(branches[0]).has_loop)
    if unguarded_count:
        results = run_branch(branches[0], None)
    else:
        results = [jnp.zeros((*x.shape, axis_size), x.dtype) for x in branches[0].out_avals]
    for number, branch in enumerate(branches[unguarded_count:], unguarded_count):
        taken = index == number if active is None else (index == number) & active
        merge = functools.partial(merge_branch, branch, taken)
        results = lax.cond(taken.any(), merge, lambda others: others, results)
    return results


def batch_scan(evaluate: Evaluate, eqn: JaxprEqn, operands: list[Any], active: Active) -> Any:
    """`jax.vmap` is left the scans that have stacked inputs or outputs, if it is safe for them."""
    params, body, axis_size = eqn.params, eqn.params["jaxpr"], get_axis_size(eqn, operands)
    xs_count, ys_count = (
        sum(a.ndim != b.aval.ndim for a, b in zip(inner, outer, strict=True))
        for inner, outer in list[Any]([(body.in_avals, eqn.invars), (body.out_avals, eqn.outvars)])
    )
    if xs_count + ys_count and not analyze_value(body).is_unsafe_to_vmap:
        return None
    carry_count, carry_stop = len(eqn.outvars) - ys_count, len(operands) - xs_count
    carry_slice = slice(carry_stop - carry_count, carry_stop)
    flags = _find_batched_carry(body, list(map(is_batched, eqn.invars, operands)), carry_slice)

    def run_body(carry: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
        results = evaluate(body, [*operands[: carry_slice.start], *carry, *xs], active)
        return _batch_carry(body, results, flags, axis_size), results[carry_count:]

    initial, xs = _batch_carry(body, operands[carry_slice], flags, axis_size), operands[carry_stop:]
    carry, ys = lax.scan(run_body, initial, xs, params["length"], params["reverse"])
    return [*carry, *ys]


class _Loop(NamedTuple):
    """A traced `while_loop`, with the constants of its condition and its body."""

    evaluate: Evaluate
    cond: Jaxpr
    body: Jaxpr
    cond_consts: list[Any]
    body_consts: list[Any]

    def compute_condition(self, state: list[Any], active: Active) -> Any:
        (condition,) = self.evaluate(self.cond, [*self.cond_consts, *state], active)
        if active is None:
            return condition
        return ensure_batched(self.cond.outvars[0], condition, len(active)) & active

    def run_body(self, state: list[Any], active: Active) -> list[Any]:
        """For the lanes whose condition holds. The others keep their state."""
        condition = self.compute_condition(state, active)
        # After a user's own `vmap`, the condition has leading axes too.
        busy = condition.any(range(condition.ndim - 1))
        results = self.evaluate(self.body, [*self.body_consts, *state], busy)
        results = _batch_carry(self.body, results, [True] * len(state), len(busy))
        return _select_lanes(condition, results, state)

    def take_lanes(self, lanes: Array) -> "_Loop":
        def take_consts(jaxpr: Jaxpr, consts: list[Any]) -> list[Any]:
            pairs = zip(jaxpr.invars, consts, strict=False)
            return [x[..., lanes] if is_batched(variable, x) else x for variable, x in pairs]

        consts = take_consts(self.cond, self.cond_consts), take_consts(self.body, self.body_consts)
        return _Loop(self.evaluate, self.cond, self.body, *consts)


def batch_while(
    evaluate: Evaluate, eqn: JaxprEqn, operands: list[Any], active: Active, is_uneven: bool
) -> Any:
    cond, body, cond_count = (eqn.params[x] for x in ("cond_jaxpr", "body_jaxpr", "cond_nconsts"))
    carry_start, axis_size = len(operands) - len(eqn.outvars), get_axis_size(eqn, operands)
    loop = _Loop(evaluate, cond, body, operands[:cond_count], operands[cond_count:carry_start])
    inputs = list(map(is_batched, eqn.invars, operands))
    flags = _find_batched_carry(body, inputs[cond_count:], slice(carry_start - cond_count, None))
    has_scalar_condition = not cond.out_avals[0].shape

    if has_scalar_condition and not any(_find_batched_outputs(cond, inputs[:cond_count] + flags)):

        def run_shared_body(state: list[Any]) -> list[Any]:
            results = evaluate(body, [*loop.body_consts, *state], active)
            return _batch_carry(body, results, flags, axis_size)

        initial = _batch_carry(body, operands[carry_start:], flags, axis_size)
        return lax.while_loop(lambda s: loop.compute_condition(s, None), run_shared_body, initial)

    initial = _batch_carry(body, operands[carry_start:], [True] * len(flags), axis_size)
    if not has_scalar_condition and active is None:  # The condition may be the same in all lanes.
        active = jnp.ones(axis_size, bool)
    width = max(axis_size // _COMPACTION_FACTOR, _MIN_LANES)
    if is_uneven and has_scalar_condition and width < axis_size:
        return _run_compacted(loop, initial, active, width)
    run_body = functools.partial(loop.run_body, active=active)
    return lax.while_loop(lambda s: loop.compute_condition(s, active).any(), run_body, initial)


class _Queue(NamedTuple):
    is_busy: Bool[Array, " R"]
    state: list[Array]
    """With the batch axis first, so that each lane's state is contiguous in memory."""


def _run_compacted(loop: _Loop, initial: list[Array], active: Active, width: int) -> list[Array]:
    """Step `width` unfinished lanes at a time, so that none pays for the slowest one's steps."""

    def step_busy_lanes(queue: _Queue) -> _Queue:
        axis_size = len(queue.is_busy)
        (lanes,) = jnp.nonzero(queue.is_busy, size=width, fill_value=axis_size)
        sources = jnp.where(lanes < axis_size, lanes, lanes[0])
        part, state = (
            loop.take_lanes(sources),
            [jnp.moveaxis(x[sources], 0, -1) for x in queue.state],
        )
        state = lax.fori_loop(0, _STEPS_PER_GATHER, lambda _, s: part.run_body(s, None), state)

        def store_lanes(whole: Array, values: Array) -> Array:
            return whole.at[lanes].set(jnp.moveaxis(values, -1, 0), mode="drop")

        is_busy = store_lanes(queue.is_busy, part.compute_condition(state, None))
        return _Queue(is_busy, list(map(store_lanes, queue.state, state)))

    queue = _Queue(
        loop.compute_condition(initial, active), [jnp.moveaxis(x, -1, 0) for x in initial]
    )
    queue = lax.while_loop(lambda queue: queue.is_busy.any(), step_busy_lanes, queue)
    return [jnp.moveaxis(x, 0, -1) for x in queue.state]


def _select_lanes(mask: Array, new: Sequence[Array], old: Sequence[Array]) -> list[Array]:
    def select_one(x: Array, y: Array) -> Array:
        axes = *range(mask.ndim - 1), x.ndim - 1
        return lax.select(lax.broadcast_in_dim(mask, x.shape, axes), x, y)

    return list(map(select_one, new, old))


def _batch_carry(body: Jaxpr, carry: Sequence[Any], flags: list[bool], axis_size: int) -> list[Any]:
    triples = zip(body.outvars, carry, flags, strict=False)
    return [ensure_batched(variable, x, axis_size) if flag else x for variable, x, flag in triples]


def _find_batched_outputs(jaxpr: Jaxpr, inputs: Sequence[bool]) -> list[bool]:
    batched = {id(variable) for variable, flag in zip(jaxpr.invars, inputs, strict=True) if flag}
    for eqn in jaxpr.eqns:
        if any(id(variable) in batched for variable in eqn.invars):
            batched.update(map(id, eqn.outvars))
    return [id(variable) in batched for variable in jaxpr.outvars]


def _find_batched_carry(body: Jaxpr, inputs: list[bool], carry: slice) -> list[bool]:
    """Which parts of a loop's state come to differ by lane. A counter, as a rule, does not."""
    while True:
        flags = list(map(max, inputs[carry], _find_batched_outputs(body, inputs)))
        if flags == inputs[carry]:
            return flags
        inputs[carry] = flags
