"""The nested-logit attacker."""

from __future__ import annotations

import math
from typing import Annotated, Any, TypeGuard

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from nljax import checks
from nljax._backend.compilation import cached_jit, put_on_device, use_tracing_config
from nljax._backend.device import require_memory
from nljax.checks import Checked, Numbers
from nljax.choice.attacker import Attacker, format_fields
from nljax.choice.nests import Gamma, Nests, check_gamma
from nljax.choice.probabilities import compute_choice


class LinearUtilityAttacker(Attacker):
    """An attacker with a slope w and a constant c for each target, and a γ for each nest."""

    w: Float[Array, "*batch N"]
    c: Float[Array, "*batch N"]
    gamma: Float[Array, "*batch G"]
    """In the order of `nests.labels`."""
    nests: eqx.AbstractVar[Any]

    @classmethod
    def build_unchecked(cls, w: Any, c: Any, gamma: Any, nests: Any) -> Any:
        """A model from estimates, which may be NaN or have γ < 0."""
        model = object.__new__(cls)
        vars(model).update(w=w, c=c, gamma=gamma, nests=nests, _core_ranks=None)
        return model

    @property
    def batch(self) -> tuple[int, ...]:
        return self.w.shape[:-1]

    def __repr__(self) -> str:
        return format_fields(self, w=self.w, c=self.c, gamma=self.gamma, nests=self.nests)

    def _get_index_shape(self, array: Array | np.ndarray) -> tuple[int, ...]:
        return self.batch

    def _record_core_ranks(self) -> None:
        """The constructor takes a batch too, and the shape of `w` gives its axes."""
        object.__setattr__(self, "_core_ranks", None)

    def _get_leaf_batch_shapes(self) -> list[tuple[int, ...]]:
        shapes = (getattr(x, "shape", ())[: len(self.batch)] for x in jax.tree.leaves(self))
        return [shape if shape == self.batch else () for shape in shapes]

    def _compute_batch_log_probs(self, coverage: Any) -> Float[Array, "... N"]:
        if type(self).log_probs.__module__.startswith("nljax."):  # These broadcast over a batch.
            return self.log_probs(coverage)
        return super()._compute_batch_log_probs(coverage)


class NestedLogit(LinearUtilityAttacker):
    """An attacker with utility u = w·x + c for a target covered with probability x.

    It picks a nest by softmax of logsumexp(γu)/γ, then a target in it by softmax of γu
    (Ling and Oh, 2018, equations 1 and 2). Leading axes of `w`, `c` and `gamma` make a
    batch of attackers; in results they come before the coverage's axes.

    Examples:
        >>> model = NestedLogit(w=[-2, -2, -1], c=[0, 0, 0], gamma=[2, 1], nests=[0, 0, 1])
        >>> print(model.probs([0.5, 0.5, 1.0]).round(3))
        [0.293 0.293 0.414]
    """

    nests: Nests = eqx.field(static=True)

    def __init__(
        self,
        w: Annotated[Numbers, "*batch N"],
        c: Annotated[Numbers, "*batch N"],
        gamma: Gamma,
        nests: Nests | Numbers,
    ) -> None:
        self.nests = Nests.of(nests)
        parts = checks.check_finite("w", w), checks.check_finite("c", c), check_gamma(gamma, nests)
        self.w, self.c, self.gamma = broadcast_parameters(*parts, self.nests.targets)

    @property
    @use_tracing_config()
    def is_rum(self) -> Bool[Array, "*batch"]:
        """Whether it is a random utility model: γ ≥ 1 in every nest of several targets."""
        return ((self.gamma >= 1) | self.nests.lone).all(-1)

    @use_tracing_config()
    def normalized(self) -> NestedLogit:
        """The same attacker as estimators report it: last c = 0, one-target nests' γ = 1."""
        gamma = jnp.where(self.nests.lone, 1.0, self.gamma)
        return self.build_unchecked(self.w, self.c - self.c[..., -1:], gamma, self.nests)

    def utility(self, coverage: Annotated[Numbers, "... N"]) -> Float[Array, "... N"]:
        return _compute_utility(self, self._check_coverage(coverage))

    def log_probs(self, coverage: Annotated[Numbers, "... N"]) -> Float[Array, "... N"]:
        return _compute_log_probs(self, self._check_coverage(coverage))

    def _check_coverage(self, coverage: Any) -> Checked:
        coverage = checks.check_coverage(coverage, self.nests.targets)
        attackers = math.prod(self.batch)
        request = f"{attackers:,} attackers under coverages of shape {coverage.shape}"
        require_memory(request, 3 * attackers * coverage.size, "ask for fewer at a time")
        return coverage


def compute_utility_error(
    dw: Float[Array, "*batch N"], dc: Float[Array, "*batch N"]
) -> Float[Array, "*batch"]:
    """The maximum error in u(x) from errors in w and c. u is linear, so it is at x = 0 or 1."""
    return jnp.maximum(abs(dc), abs(dc + dw)).max(-1)


def is_nested_logit(model: Any) -> TypeGuard[NestedLogit]:
    """Whether the paper's formulas apply. They do not to a subclass that overrides `log_probs`."""
    return isinstance(model, NestedLogit) and type(model).log_probs is NestedLogit.log_probs


def require_model(model: Any, caller: str) -> NestedLogit:
    if not is_nested_logit(model):
        hint = "; sample, mle and defend take any attacker" * isinstance(model, Attacker)
        raise ValueError(f"{caller} takes a NestedLogit, not a {type(model).__name__}{hint}.")
    return model


def require_single_model(model: Any, caller: str) -> NestedLogit:
    if require_model(model, caller).batch:
        raise ValueError(f"{caller} takes one attacker, not a batch of shape {model.batch}.")
    return model


def broadcast_parameters(w: Checked, c: Checked, gamma: Checked, targets: int) -> list[Array]:
    checks.check_last_axis("w", w, targets, "target")
    checks.check_last_axis("c", c, targets, "target")
    batch = checks.broadcast_batch_shapes(w=w.shape[:-1], c=c.shape[:-1], gamma=gamma.shape[:-1])
    require_memory(f"A batch of shape {batch}", 4 * math.prod(batch) * targets, "split it")
    return [put_on_device(x * np.ones((*batch, 1))) for x in (w, c, gamma)]


def expand_for_coverage(parameter: Array, coverage: Array) -> Array:
    """Insert an axis for each leading axis of `coverage`, before the last axis of `parameter`."""
    return jnp.expand_dims(parameter, tuple(range(-coverage.ndim, -1)))


@cached_jit()
def _compute_utility(model: NestedLogit, coverage: Float[Array, "... N"]) -> Float[Array, "... N"]:
    coverage_term = expand_for_coverage(model.w, coverage) * coverage
    return coverage_term + expand_for_coverage(model.c, coverage)


@cached_jit()
def _compute_log_probs(model: NestedLogit, coverage: Array) -> Float[Array, "... N"]:
    gamma = expand_for_coverage(model.gamma, coverage)
    scaled = model.nests.spread(gamma) * _compute_utility(model, coverage)
    return compute_choice(scaled, 1 / gamma, model.nests).log_probs
