"""`Fit`, the result of every estimator, and its status codes."""

from __future__ import annotations

import abc
import enum
import math
from typing import Annotated, Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Integer, PRNGKeyArray

from nljax import checks
from nljax._backend.compilation import run_with_numpy
from nljax.checks import Numbers
from nljax.choice.attacker import Attacker, format_fields
from nljax.choice.model import NestedLogit, is_nested_logit
from nljax.choice.nests import Nests
from nljax.estimators.likelihood import compute_run_log_likelihoods
from nljax.estimators.report import format_estimates

_NO_DRAWS = "Only a fit by nljax.pooled has draws; fit the counts with that."


class Status(enum.IntEnum):
    """Why a run has no estimate. `Status(int(fit.status))` names one run's."""

    OK = 0
    ZERO_COUNT = 1
    """A target was not attacked under some coverage, which leaves a logarithm undefined."""
    SINGULAR = 2
    """These coverages and counts do not determine every parameter."""
    NO_MAXIMUM = 3
    """The likelihood has no finite maximizer, as when a target is never attacked."""
    NOT_CONVERGED = 4
    """The optimiser reached `max_steps`."""
    BAD_INPUT = 5
    """A count, coverage or γ that could not be checked beforehand, as under `jit`, is invalid."""
    NOT_FINITE = 6
    """The estimate, or the likelihood at the start, holds NaN or infinity."""
    NEGATIVE_GAMMA = 7
    """No plan could be made, as some γ is 0 or less. Only results from 0.1.0 hold such runs."""


class Parameters(NamedTuple):
    """One number for each parameter of a `NestedLogit`, such as its variance."""

    w: Float[Array, "*batch N"]
    c: Float[Array, "*batch N"]
    gamma: Float[Array, "*batch G"]


class Evidence(eqx.Module):
    """A fit's input data, from which standard errors and intervals are computed on demand.

    Every array starts with as many axes as the fit's batch has, of length 1 where runs share it.
    """

    counts: Any
    coverage: Any

    @abc.abstractmethod
    def compute_variances(self, fit: Fit) -> Any: ...

    def compute_interval(self, fit: Fit, z: Float[Array, ""]) -> tuple[Any, Any]:
        """The Wald interval for the normal quantile `z`, unless a subclass has a better one."""
        return compute_wald_interval(fit.model, fit.stderr, z)

    def sample_draws(self, fit: Fit, key: PRNGKeyArray, draw_count: int) -> NestedLogit:
        raise ValueError(_NO_DRAWS)


class Fit(eqx.Module):
    """Estimates for a batch of runs, each with its `Status`. `fit[0]` is the first run's.

    An estimator of your own builds one from `w`, `c`, `gamma` and `nests`; only shapes are
    checked. nljax's estimators set the last c to 0 and give NaN for a run that failed.
    """

    model: Any
    """A `NestedLogit`, or the kind of `Attacker` that `mle` was given."""
    status: Integer[Array, "*batch"]
    on_bound: Bool[Array, "*batch G"]
    """Which γ ended on one of `gamma_bounds`."""
    gamma_bounds: tuple[float, float] | None = eqx.field(static=True)
    variances: Partial | None
    """For an estimator of your own: maps `model` to the variances of w, c and γ."""
    evidence: Evidence | None

    def __init__(
        self,
        w: Annotated[Numbers, "*batch N"],
        c: Annotated[Numbers, "*batch N"],
        gamma: Annotated[Numbers, "*#batch G"],
        nests: Nests | Numbers,
        *,
        status: Annotated[Numbers, "*#batch"] = Status.OK,
        on_bound: Annotated[Numbers, "*#batch G"] = False,
        gamma_bounds: tuple[float, float] | None = None,
        variances: Partial | None = None,
    ) -> None:
        nests = Nests.of(nests)
        w, c, gamma = (jnp.asarray(checks.copy_if_numpy(x), float) for x in (w, c, gamma))
        status = jnp.asarray(checks.copy_if_numpy(status), jnp.int32)
        on_bound = jnp.asarray(checks.copy_if_numpy(on_bound), bool)
        checks.check_last_axis("w", w, nests.targets, "target")
        checks.check_last_axis("c", c, nests.targets, "target")
        checks.check_last_axis("gamma", gamma, nests.count, "nest")
        batch = checks.broadcast_batch_shapes(
            w=w.shape[:-1], c=c.shape[:-1], gamma=gamma.shape[:-1], status=status.shape
        )
        w, c, gamma = (jnp.broadcast_to(x, batch + x.shape[-1:]) for x in (w, c, gamma))
        self.model = NestedLogit.build_unchecked(w, c, gamma, nests)
        self.status = jnp.broadcast_to(status, batch)
        self.on_bound = jnp.broadcast_to(on_bound, gamma.shape)
        self.gamma_bounds = gamma_bounds
        self.variances = variances
        self.evidence = None

    @classmethod
    def from_estimate(
        cls,
        estimate: Estimate,
        evidence: Evidence | None,
        gamma_bounds: tuple[float, float] | None = None,
        variances: Partial | None = None,
    ) -> Fit:
        """Wrap a batch of estimates of any attacker type, without validation."""
        fit = object.__new__(cls)
        vars(fit).update(estimate._asdict(), evidence=evidence)
        vars(fit).update(gamma_bounds=gamma_bounds, variances=variances)
        return fit

    @property
    def ok(self) -> Bool[Array, "*batch"]:
        return run_with_numpy(lambda status: status == Status.OK, self.status)

    @property
    def log_likelihood(self) -> Float[Array, "*batch"]:
        """Σ counts·log D at the estimate; NaN for a failed run."""
        if self.evidence is None:
            raise ValueError("This Fit holds no counts; call nljax.log_likelihood on its model.")
        data = self.evidence.counts, self.evidence.coverage
        return jnp.where(self.ok, compute_run_log_likelihoods(self.model, *data), jnp.nan)

    @property
    def stderr(self) -> Any:
        """Large-sample standard errors: 0 for what was not estimated, NaN for a failed run.

        They are `w`, `c` and `gamma`, or have the structure of an attacker of your own. A γ on a
        bound is treated as free, so that the others' errors allow for it.
        """
        if self.evidence is not None:
            variances = self.evidence.compute_variances(self)
        elif self.variances is not None:
            variances = self.variances(self.model)
        else:
            raise ValueError("This Fit has no standard errors; build it with variances=.")
        floats, others = eqx.partition(variances, eqx.is_inexact_array)
        return eqx.combine(run_with_numpy(_compute_stderr, floats, self.status), others)

    def interval(self, confidence: float = 0.95) -> tuple[Any, Any]:
        """Lower and upper limits, each like `stderr`.

        They are Wald intervals where every γ is precisely estimated. Elsewhere they follow the
        profile likelihood, and may be asymmetric or infinite. A `pooled` fit's come from its draws.
        """
        z = ndtri((1 + checks.check_probability("confidence", confidence)) / 2)
        if self.evidence is None:
            return compute_wald_interval(self.model, self.stderr, z)
        return self.evidence.compute_interval(self, z)

    def draws(self, key: PRNGKeyArray, number: int = 64) -> NestedLogit:
        """Sample `number` attackers from a `pooled` fit's posterior, on a new first axis."""
        checks.check_key(key)
        if self.evidence is None:
            raise ValueError(_NO_DRAWS)
        draw_count = checks.check_count("number", number, maximum=10**6)
        return self.evidence.sample_draws(self, key, draw_count)

    def summary(self, run: int = 0) -> str:
        """A table of one run's estimates, standard errors and 95% intervals."""
        status, batch = np.ravel(self.status), self.status.shape
        run = checks.check_count("run", run, minimum=0, maximum=len(status) - 1)
        title = Status(status[run]).name.lower().replace("_", " ")
        if batch:
            title = f"run {run}: {title} ({np.sum(self.ok):,} of {len(status):,} runs ok)"
        if status[run] != Status.OK:
            return title
        run_fit = self[np.unravel_index(run, batch)] if batch else self
        table = format_estimates(
            run_fit.model, run_fit.stderr, *run_fit.interval(), run_fit.on_bound
        )
        return f"{title}\n{table}"

    def __getitem__(self, index: Any) -> Fit:
        batch = self.status.shape
        index = checks.check_batch_index(index, batch)
        estimate = Estimate(self.model[index], self.status[index], self.on_bound[index])

        def index_leaf(array: Any) -> Any:
            """Gather by flat index, so that an array which runs share is not copied for each."""
            if not eqx.is_array(array):
                return array
            sizes, core_shape = array.shape[: len(batch)], array.shape[len(batch) :]
            if math.prod(sizes) == 1:
                return array.reshape((1,) * estimate.status.ndim + core_shape)
            flat_indices = jnp.broadcast_to(jnp.arange(math.prod(sizes)).reshape(sizes), batch)
            return jnp.asarray(array).reshape(-1, *core_shape)[flat_indices[index]]

        variances = None
        if self.variances is not None:
            variances = Partial(
                _get_stored_variances, jax.tree.map(index_leaf, self._broadcast_variances())
            )
        return Fit.from_estimate(
            estimate, jax.tree.map(index_leaf, self.evidence), self.gamma_bounds, variances
        )

    def _broadcast_variances(self) -> Parameters:
        assert self.variances is not None
        shapes = (x.shape for x in jax.tree.leaves(self.model))
        return Parameters(*map(jnp.broadcast_to, self.variances(self.model), shapes))

    def __repr__(self) -> str:
        return format_fields(self, model=self.model, status=self.status, on_bound=self.on_bound)


def _compute_stderr(variances: Any, status: Any) -> Any:
    xp: Any = np if isinstance(status, np.ndarray) else jnp
    return mask_failed_runs(jax.tree.map(xp.sqrt, variances), status == Status.OK, xp)


def _get_stored_variances(variances: Parameters, _: NestedLogit) -> Parameters:
    return variances


class Estimate(NamedTuple):
    model: Any
    status: Integer[Array, "*batch"]
    on_bound: Bool[Array, "*batch G"]

    @classmethod
    def from_model(
        cls, model: Attacker, status: Integer[Array, ""], on_bound: Bool[Array, " G"]
    ) -> Estimate:
        """Mask a failed run with NaN. A non-finite `model` gets the status `NOT_FINITE`."""
        parameters, others = eqx.partition(model, eqx.is_inexact_array)
        finite = jnp.isfinite(sum(x.sum() for x in jax.tree.leaves(parameters)))
        status = jnp.where((status == Status.OK) & ~finite, jnp.int32(Status.NOT_FINITE), status)
        ok = status == Status.OK
        return cls(eqx.combine(mask_failed_runs(parameters, ok), others), status, on_bound & ok)


def mask_failed_runs(values: Any, ok: Any, xp: Any = jnp) -> Any:
    """Set to NaN the runs that are not `ok`. `xp` is the array namespace."""

    def mask_leaf(leaf: Any) -> Any:
        return xp.where(ok.reshape(ok.shape + (1,) * max(leaf.ndim - ok.ndim, 0)), leaf, np.nan)

    return jax.tree.map(mask_leaf, values)


def select_first_failure(*failures: tuple[Bool[Array, ""], Status]) -> Integer[Array, ""]:
    """A run's status: the first listed failure that applies to it."""
    status = jnp.int32(Status.OK)
    for applies, reason in reversed(failures):
        status = jnp.where(applies, jnp.int32(reason), status)
    return status


def compute_wald_interval(model: Any, stderr: Any, z: Float[Array, ""]) -> tuple[Any, Any]:
    """The estimate ± z standard errors. γ's is built on 1/γ, which is nearly normal."""

    def shift_estimate(z: Array) -> Any:
        if not is_nested_logit(model):
            parameters, others = eqx.partition(model, eqx.is_inexact_array)
            errors = eqx.filter(stderr, eqx.is_inexact_array)
            return eqx.combine(jax.tree.map(lambda x, dx: x + z * dx, parameters, errors), others)
        dw, dc, dgamma = stderr
        mu = 1 / model.gamma - z * dgamma / model.gamma**2
        gamma = jnp.where(dgamma == 0, model.gamma, 1 / jnp.maximum(mu, 0))
        return Parameters(model.w + z * dw, model.c + z * dc, gamma)

    return shift_estimate(-z), shift_estimate(z)
