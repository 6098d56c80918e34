"""`nl.defend`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from nljax import checks
from nljax._backend.compilation import cached_jit
from nljax._backend.device import require_memory
from nljax.checks import Numbers
from nljax.choice.attacker import (
    Attacker,
    compute_validated_log_probs,
    get_batch_shape,
    infer_leading_batch_axis,
    partition_batch,
    require_attacker,
)
from nljax.choice.model import NestedLogit, is_nested_logit
from nljax.defence.certificate import Certifier, compile_certificate_ahead, get_default_tolerance
from nljax.defence.payoffs import Payoffs
from nljax.defence.search import DEFAULT_START_COUNT, Point, search_coverage
from nljax.numerics.budget import Limits
from nljax.numerics.groups import GroupLimits


class Plan(NamedTuple):
    """A coverage and its expected utility, as `defend` returns them."""

    coverage: Float[Array, "*batch N"]
    value: Float[Array, "*batch"]
    upper_bound: Float[Array, "*batch"]
    """No feasible coverage has a higher value. Infinite without a certificate."""


def defend(
    model: Attacker,
    reward: Annotated[Numbers, "#N"],
    penalty: Annotated[Numbers, "#N"],
    budget: Annotated[Numbers, "*#batch"] = 1.0,
    *,
    lower: Annotated[Numbers, "#N"] = 0.0,
    upper: Annotated[Numbers, "#N"] = 1.0,
    groups: Sequence[int | str] | Numbers | None = None,
    group_lower: Mapping[Any, Any] | Numbers | None = None,
    group_upper: Mapping[Any, Any] | Numbers | None = None,
    average: bool = False,
    certify: bool | None = None,
    tolerance: float | None = None,
    starts: int = DEFAULT_START_COUNT,
) -> Plan:
    """Maximise Σ D(x)·(x·reward + (1 − x)·penalty), with Σx ≤ budget and lower ≤ x ≤ upper.

    A batch of attackers or budgets gives one plan each. NaN or γ ≤ 0 in an attacker gives NaN.

    Args:
        groups: Each target's group, such as its district. A group's coverages sum to between
            `group_lower` and `group_upper`, which are one number or a mapping from groups. The
            bound then ignores the groups, so it holds but may be loose.
        average: One plan for the mean utility against a batch of attackers. Its bound is the mean
            of their separate bounds.
        certify: Whether to prove a bound, which runs from Python and may find a better plan; by
            default for a `NestedLogit` only. Without it, `jit`, `vmap` and `grad` all work.
        tolerance: The gap to close, as a share of the payoffs' span: by default 10⁻⁶ up to 20
            targets, and 3·10⁻³ beyond.

    Examples:
        >>> import nljax as nl
        >>> plan = nl.defend(nl.examples.two_by_two()[0], [4, 2, 5, 3], [-6, -3, -7, -2])
        >>> print(plan.coverage.round(6), f"{plan.value:.4f} {plan.upper_bound:.4f}")
        [0. 1. 0. 0.] 0.9584 0.9584
    """
    model = require_attacker(model, "defend")
    certify = is_nested_logit(model) if certify is None else certify
    if certify and not is_nested_logit(model):
        raise ValueError(
            f"The certificate takes a NestedLogit, not a {type(model).__name__}; leave certify out."
        )
    model, target_count = _resolve_axes(model, average, (reward, penalty, lower, upper))
    model_batch = get_batch_shape(model)
    grouping = groups, group_lower, group_upper
    payoffs = Payoffs.from_arguments(reward, penalty, budget, lower, upper, target_count, *grouping)
    starts = checks.check_count("starts", starts, maximum=10**4)
    if certify and not checks.is_concrete(model, payoffs):
        raise ValueError(
            "The certificate runs from Python; under jit, vmap or grad, pass certify=False."
        )
    gap = get_default_tolerance(target_count)
    if tolerance is not None:
        gap = float(checks.check_probability("tolerance", tolerance))

    plan_batch, budgets = () if average else model_batch, payoffs.limits.budget
    batch = checks.broadcast_batch_shapes(model=plan_batch, budget=budgets.shape)
    plan_count, average_count = math.prod(batch), math.prod(model_batch) if average else 1
    require_memory(
        f"{plan_count:,} plans for {target_count:,} targets, from {starts:,} starts,",
        average_count * target_count * starts * (4 * plan_count + 12),
        "ask for fewer plans, attackers or starts at a time",
    )
    if certify:  # The arrays are concrete, and NumPy reshapes them without compiling.
        model = jax.device_get(model)
    if certify and not batch and not average and groups is None:
        compile_certificate_ahead(cast(NestedLogit, model), payoffs)
    # The axes of the attackers become (*batch, those to average over).
    leading_axes = (*_pad_shape(plan_batch, len(batch)), average_count)
    arrays, static = eqx.partition(_broadcast_shared_arrays(model), eqx.is_array)
    arrays = jax.tree.map(lambda x: x.reshape(leading_axes + x.shape[len(model_batch) :]), arrays)
    budgets = budgets.reshape(_pad_shape(budgets.shape, len(batch)))
    models, payoffs = eqx.combine(arrays, static), payoffs.with_limits(budget=budgets)

    best = search_coverage(models, payoffs, starts)
    if not certify:
        return _build_plan(best.coverage, best.value, np.array(np.inf))
    if average and jnp.isnan(best.value).any():
        raise ValueError("Some attackers to average over have NaN or γ ≤ 0; keep only ok fits.")
    models, payoffs, best = jax.device_get((models, payoffs, best))
    return _certify_batch(models, payoffs, best, gap)


def _pad_shape(shape: tuple[int, ...], rank: int) -> tuple[int, ...]:
    return (1,) * (rank - len(shape)) + shape


def _broadcast_shared_arrays(model: Attacker) -> Attacker:
    """Give the batch axes to every array, including those that all attackers share."""
    if not (batch_shape := get_batch_shape(model)):
        return model

    def broadcast_leaf(leaf: Any) -> Any:
        return jnp.broadcast_to(leaf, batch_shape + leaf.shape) if eqx.is_array(leaf) else leaf

    batched, shared = partition_batch(model)
    return eqx.combine(batched, jax.tree.map(broadcast_leaf, shared))


def _resolve_axes(model: Attacker, average: bool, vectors: tuple[Any, ...]) -> tuple[Attacker, int]:
    """Return the attacker with its batch axes recorded, and the number of targets."""
    if is_nested_logit(model):
        return model, model.nests.targets
    # If every payoff and limit is a scalar, the attacker's arrays determine the number of targets.
    size = max(checks.as_numeric_array("A payoff or limit", vector).size for vector in vectors)
    model = infer_leading_batch_axis(model, size) if average else model
    log_probs = compute_validated_log_probs(model, jnp.full(size, 0.5))
    shape = log_probs.shape[len(get_batch_shape(model)) :]
    if len(shape) != 1 or shape == (1,):
        raise ValueError(
            f"defend needs one {type(model).__name__} whose log_probs gives a number for each "
            f"target, but it gave the shape {shape}; give a reward for each target, and build a "
            "batch with jax.vmap."
        )
    return model, shape[0]


@cached_jit()
def _build_plan(coverage: Any, value: Any, upper_bound: Any) -> Plan:
    failed = jnp.isnan(value)
    coverage = jnp.where(failed[..., None], jnp.nan, coverage)
    return Plan(coverage, value, jnp.where(failed, jnp.nan, upper_bound))


def _certify_batch(models: NestedLogit, payoffs: Payoffs, best: Point, gap: float) -> Plan:
    batch = best.value.shape
    models = jax.tree.map(lambda x: np.broadcast_to(x, batch + x.shape[-2:]), models)
    budgets = np.broadcast_to(payoffs.limits.budget, batch)
    coverage, value, bound = np.array(best.coverage), np.array(best.value), np.full(batch, np.nan)
    for index in np.ndindex(batch):
        if not np.isnan(value[index]):
            game_payoffs = payoffs.with_limits(budget=np.asarray(budgets[index]))
            game_models, point = _index_tree((models, best), index)
            point, bound[index] = _certify_point(game_models, game_payoffs, point, gap)
            coverage[index], value[index] = point.coverage, point.value
    return _build_plan(coverage, value, bound)


def _index_tree(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda x: np.asarray(x[index]), tree)


def _certify_point(
    models: NestedLogit, payoffs: Payoffs, best: Point, gap: float
) -> tuple[Point, float]:
    """Return the best point, which may improve on `best`, and the upper bound."""
    if len(models.w) == 1 and not isinstance(payoffs.limits, GroupLimits):
        certifier = Certifier(_index_tree(models, 0), payoffs, best, gap)
        bound = certifier.prove_upper_bound()
        return certifier.best, bound
    # Dropping the groups relaxes the problem, so the bound still holds.
    low, high, budget = payoffs.limits.low, payoffs.limits.high, payoffs.limits.budget
    payoffs = payoffs._replace(limits=Limits(low, high, budget))
    batched = payoffs.with_limits(budget=budget[None])
    optima = jax.device_get(search_coverage(_index_tree(models, np.s_[:, None]), batched))
    pairs = (_index_tree((models, optima), m) for m in range(len(models.w)))
    bounds = [Certifier(model, payoffs, point, gap).prove_upper_bound() for model, point in pairs]
    return best, float(max(np.mean(bounds), best.value))
