"""Projected descent on the logarithm of the summed Cramér–Rao variances, from many starts.

The unknowns are the coverages, and logits whose softmax is each coverage's share of the attacks.
The constants were tuned on the paper's attacker and on random ones of 4 to 10,000 targets.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from nljax._backend.batching import map_runs
from nljax._backend.compilation import cached_jit
from nljax._backend.device import choose_chunk_width
from nljax.choice.model import NestedLogit
from nljax.estimators.batches import count_cells_per_run
from nljax.estimators.paper.cramer_rao import compute_min_variances
from nljax.numerics.budget import Limits

_STEP_COUNT = 300

_PASSES_PER_STEP = 4
"""Passes over the attackers' arrays, per start and coverage."""

# Momentum, with a learning rate that decays from 0.15 to 0.3% of that. Gradients are normalized per
# start, since Adam's per-entry scaling would distort the projection.
_OPTIMIZER = optax.chain(
    optax.trace(decay=0.8),
    optax.scale_by_learning_rate(optax.cosine_decay_schedule(0.15, _STEP_COUNT, alpha=0.003)),
)

_COVERAGE_RATE, _LOGIT_RATE = 0.3, 3.0
"""The coverage gradient's RMS relative to `coverage_scale`, and the logit gradient's factor."""

_MAX_BUDGET_RATIO = 4
"""A target is expected to get at most this multiple of an equal share of the free budget."""

_MAX_LOGIT = 2
"""Limits the ratio of two coverages' attacks to 55, beyond which one is effectively unused."""

_MAX_RANGE_SHRINK = 5
"""A step that shrinks the range of a target's coverages by this factor is halved."""


class Criterion(NamedTuple):
    weights: Any
    """1 for each of w, c and γ that enters the loss, and 0 otherwise."""
    known_gamma: Any
    equal_shares: Any


class _Variables(NamedTuple):
    coverage: Float[Array, "K N"]
    logits: Float[Array, " K"]


class _State(NamedTuple):
    current: _Variables
    momentum: Any
    best: _Variables
    best_loss: Float[Array, ""]
    identified: Bool[Array, " M"]
    """The attackers that the start point identifies. The others cannot rank designs."""


def _count_passes(key: Any, model: Any, limits: Any, criterion: Any, shape: tuple[int, ...]) -> int:
    start_count, coverage_count, _ = shape
    return _STEP_COUNT * _PASSES_PER_STEP * start_count * coverage_count


@cached_jit(_count_passes)
def optimize_design(
    key: PRNGKeyArray, model: NestedLogit, limits: Limits, criterion: Criterion, shape: tuple
) -> tuple[Float[Array, "K N"], Float[Array, " K"], Float[Array, ""]]:
    """Return the coverages, their shares and the summed variances. `shape` is (starts, K, N)."""
    models, is_valid = _replace_invalid_models(model)
    uniform = jax.random.uniform(key, shape)
    cells = len(is_valid) * count_cells_per_run(shape)
    width = max(choose_chunk_width(8 * cells), min(shape[0], 4))
    runs = map_runs(_run_descent, (models, is_valid, limits, criterion), uniform, 1, width, cells)
    identified_count = runs.identified.sum(1)
    best = jnp.where(identified_count == identified_count.max(), runs.best_loss, jnp.inf).argmin()
    coverage, logits = (leaf[best] for leaf in runs.best)
    return coverage, jax.nn.softmax(logits), jnp.exp(runs.best_loss[best])


def _run_descent(shared: tuple[Any, ...], uniform: Float[Array, "K N"]) -> _State:
    models, is_valid, limits, criterion = shared
    free_budget = limits.budget - limits.low.sum()
    coverage_scale = jnp.minimum(1, _MAX_BUDGET_RATIO * free_budget / len(limits.low))

    def compute_loss(
        variables: _Variables, identified: Array, is_first: Array
    ) -> tuple[Array, ...]:
        """The mean logarithm of the summed variances."""
        samples = len(uniform) * jax.nn.softmax(variables.logits)
        compute_batch = jax.vmap(compute_min_variances, (0, None, None, None))
        variances = compute_batch(models, variables.coverage, samples, criterion.known_gamma)
        terms = zip(criterion.weights, variances, strict=True)
        trace = sum(jnp.where(weight > 0, variance.sum(1), 0) for weight, variance in terms)
        identified &= jnp.isfinite(trace) | ~is_first
        return jnp.log(jnp.where(identified, trace, 1)).sum() / identified.sum(), identified

    def take_step(index: Int[Array, ""], state: _State) -> _State:
        current, loss_and_grad = state.current, jax.value_and_grad(compute_loss, has_aux=True)
        (loss, identified), gradient = loss_and_grad(current, state.identified, index == 0)
        gradient_rms = jnp.sqrt((gradient.coverage**2).mean())
        scaled = _Variables(
            coverage=_COVERAGE_RATE * coverage_scale * gradient.coverage / gradient_rms,
            logits=jnp.where(criterion.equal_shares, 0, _LOGIT_RATE * gradient.logits),
        )
        update: Any
        update, momentum = _OPTIMIZER.update(jax.tree.map(jnp.nan_to_num, scaled), state.momentum)
        logits = jnp.clip(current.logits + update.logits, -_MAX_LOGIT, _MAX_LOGIT)
        proposal = _Variables(_project_step(current.coverage, update.coverage, limits), logits)
        best = optax.tree.where(loss < state.best_loss, current, state.best)
        return _State(proposal, momentum, best, jnp.fmin(loss, state.best_loss), identified)

    # Scaled into the budget, since a projection would leave some targets never covered.
    extra = jnp.minimum(coverage_scale, limits.high - limits.low) * uniform**2
    extra *= jnp.minimum(free_budget / extra.sum(1, keepdims=True), 1)
    start = _Variables(limits.low + extra, jnp.zeros(len(uniform)))
    loss = jnp.array(jnp.inf, float)
    initial = _State(start, _OPTIMIZER.init(start), start, loss, is_valid)
    return lax.fori_loop(0, _STEP_COUNT, take_step, initial)


def _project_step(coverage: Float[Array, "K N"], step: Array, limits: Limits) -> Array:
    """Keep each target's K coverages distinct, since its w is otherwise unidentified."""
    coverage_range, mean_square = jnp.ptp(coverage, 0), (step**2).mean(0)
    length = jnp.sqrt(mean_square) + jnp.sqrt(mean_square.mean())
    # A target with a small coverage range moves less, in both the step and the projection.
    step_weight = jnp.fmin(coverage_range / (2 * length), 1) + 1e-30
    proposal, _ = jax.vmap(limits.project_coverage, (0, None))(
        coverage + step_weight * step, step_weight
    )
    collapsing = (jnp.ptp(proposal, 0) < coverage_range / _MAX_RANGE_SHRINK).any()
    return jnp.where(collapsing, (coverage + proposal) / 2, proposal)


def _replace_invalid_models(model: NestedLogit) -> tuple[NestedLogit, Bool[Array, " M"]]:
    """Flatten the batch, and substitute the first valid model for each invalid one."""
    models = jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), model)
    is_valid = jnp.isfinite((models.w + models.c).sum(1)) & (models.gamma > 0).all(1)
    return models[jnp.where(is_valid, jnp.arange(len(is_valid)), is_valid.argmax())], is_valid
