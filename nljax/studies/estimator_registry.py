"""The estimators that a study compares, and how each is called."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from nljax import checks
from nljax._backend import cache
from nljax._backend.batching import call_on_whole_batch
from nljax._backend.compilation import use_tracing_config
from nljax._backend.fingerprint import Fingerprinter
from nljax.choice.model import NestedLogit
from nljax.choice.nests import Nests
from nljax.estimators.fit import Fit
from nljax.estimators.mle import mle, mle_lbfgs
from nljax.estimators.paper.closed_form import closed_form
from nljax.estimators.paper.gls import gls
from nljax.estimators.pooling.pooled import pooled
from nljax.montecarlo.factors import format_label

Estimator = Callable[..., Fit]


def fit_logit(
    counts: Any, coverage: Any, nests: Any, *, gamma: Any = None, smoothing: Any = 0.0
) -> Fit:
    """The three-strategy estimator of Haghtalab et al. (2016), which ignores nests and γ.

    The paper's closed form is that estimator when every target is a nest of its own.
    """
    if len(coverage) != 3:
        raise ValueError(
            f"logit takes exactly 3 coverages, not {len(coverage)}; "
            "for more, use gls with a nest for each target."
        )
    return closed_form(counts, coverage, np.arange(jnp.shape(coverage)[-1]), smoothing=smoothing)


ESTIMATORS: dict[str, Estimator] = {
    "closed_form": closed_form,
    "gls": gls,
    "mle": mle,
    "mle_lbfgs": mle_lbfgs,
    "pooled": pooled,
    "logit": fit_logit,
}


class Method(NamedTuple):
    """An estimator, and whether it receives the true γ."""

    label: str
    estimator: Estimator
    known_gamma: bool

    @property
    def name(self) -> str | None:
        """The key in `ESTIMATORS`, or None for a custom estimator."""
        return identify_estimator(self.estimator)[0]

    @property
    def is_builtin(self) -> bool:
        """Whether its name and its options as JSON identify it, so that no digest is needed."""
        name, options = identify_estimator(self.estimator)
        return name is not None and not {"optimizer", "start"} & options.keys()

    @property
    def algorithm(self) -> str | None:
        """The built-in estimator that computes the fit. The logit is the closed form."""
        return "closed_form" if self.name == "logit" else self.name

    @property
    def needs_nests(self) -> bool:
        return self.algorithm == self.name

    def fit_run(self, counts: Float[Array, "K N"], coverage: Any, nests: Any, gamma: Any) -> Fit:
        """`gamma` reaches the estimator only if it is known."""
        keywords = {"gamma": gamma} if self.known_gamma else {}
        if self.name:
            return self.estimator(counts, coverage, nests, **keywords)

        def fit_lanes(counts: Float[Array, "R K N"], shared: tuple[Any, dict[str, Any]]) -> Fit:
            # Indexing turns a function for the variances into arrays.
            return self._fit_batch(counts, shared[0], nests, shared[1])[:]

        return call_on_whole_batch(fit_lanes, counts, (coverage, keywords))[0]

    def validate_inputs(
        self, truth: Any, shape: tuple[int, ...], coverage: Any, nests: Any, gamma: Any
    ) -> None:
        """Reject what the estimator rejects, and a γ of `truth` to learn outside its bounds."""
        bounds, fitted_nests = self._dry_run(shape, coverage, nests, gamma), get_nests(nests)
        if bounds is None or fitted_nests is None or not isinstance(truth, NestedLogit):
            return
        is_learned = ~truth.nests.lone & (fitted_nests.places_of(truth.nests) >= 0)
        (low, high), learned = bounds, truth.gamma[..., is_learned]
        if (outside := learned[(learned < low) | (learned > high)]).size:
            raise ValueError(
                f"A true gamma of {outside[0]:g} is outside the bounds ({low:g}, {high:g}) of "
                f"estimator {self.label!r}; widen its gamma_bounds, or set known_gamma."
            )

    def _dry_run(self, shape: tuple[int, ...], coverage: Any, nests: Any, gamma: Any) -> Any:
        """Trace with a concrete `coverage`, so that value checks run, and return the γ bounds."""
        keywords = {"gamma": gamma} if self.known_gamma else {}
        try:
            inspect.signature(self.estimator).bind("counts", "coverage", "nests", **keywords)
        except TypeError:
            raise ValueError(
                f"Estimator {self.label!r} must take (counts, coverage, nests, gamma=None)."
            ) from None
        bounds = []

        def record_bounds(counts: Array) -> None:
            if self.name:
                bounds.append(self.estimator(counts, coverage, nests, **keywords).gamma_bounds)
            else:
                bounds.append(self._fit_batch(counts[None], coverage, nests, keywords).gamma_bounds)

        @use_tracing_config()
        def trace_estimator() -> Any:
            jax.eval_shape(record_bounds, jax.ShapeDtypeStruct(shape, float))
            return bounds[0]

        inputs = self.estimator, self.known_gamma, shape, coverage, nests
        return cache.memoize_on_disk(Fingerprinter().compute_key(inputs), trace_estimator)

    def _fit_batch(self, counts: Array, coverage: Any, nests: Any, keywords: dict[str, Any]) -> Fit:
        fit = self.estimator(counts, coverage, nests, **keywords)
        run_count, _, target_count = counts.shape
        if isinstance(fit, Fit) and fit.status.shape == (run_count,):
            nests = getattr(fit.model, "nests", None)
            if getattr(nests, "targets", target_count) == target_count:
                return fit
        raise ValueError(
            f"Estimator {self.label!r} must return an nljax.Fit with one run for each table of "
            "counts (runs, K, N)."
        )


def get_nests(nests_or_model: Any) -> Nests | None:
    nests = nests_or_model.nests if isinstance(nests_or_model, NestedLogit) else nests_or_model
    return nests if isinstance(nests, Nests) else None


def identify_estimator(estimator: Estimator) -> tuple[str | None, dict[str, Any]]:
    """Its key in `ESTIMATORS` or None, and the options that `functools.partial` binds."""
    options = {}
    if isinstance(estimator, functools.partial):
        estimator, options = estimator.func, dict(sorted(estimator.keywords.items()))
    return find_name(ESTIMATORS, estimator), options


def find_name(registry: Mapping[str, Any], function: Any) -> str | None:
    return next((name for name, builtin in registry.items() if builtin is function), None)


def resolve_functions(kind: str, entries: Any, registry: Mapping[str, Any]) -> dict[str, Any]:
    """`entries` lists keys of `registry`, or maps labels to such keys or to functions."""
    if not isinstance(entries, Mapping):
        names = list(entries) if isinstance(entries, list | tuple) else [entries]
        if not all(isinstance(name, str) for name in names):
            raise ValueError(
                f"{kind}s must list names, or map names to functions, like {{'mine': function}}."
            )
        entries = {name: name for name in names}
    for entry in entries.values():
        if not callable(entry):
            checks.check_choice(kind, format_label(entry), registry)
    return {format_label(label): x if callable(x) else registry[x] for label, x in entries.items()}


def check_estimators(estimators: Any) -> dict[str, Estimator]:
    if not (functions := resolve_functions("estimator", estimators, ESTIMATORS)):
        raise ValueError("estimators is empty; name at least one, such as 'closed_form'.")
    return functions
