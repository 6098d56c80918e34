"""A study's validated arguments, and the Monte Carlo job that they define."""

import functools
import inspect
import itertools
import math
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from nljax import checks
from nljax._backend.device import choose_chunk_width, floor_power_of_two, require_memory
from nljax.choice.model import NestedLogit, is_nested_logit
from nljax.defence.defend import Plan, defend
from nljax.defence.payoffs import Payoffs
from nljax.defence.search import DEFAULT_START_COUNT
from nljax.estimators.batches import count_cells_per_run
from nljax.hints import format_hint
from nljax.montecarlo.job import MAX_POINTS, Job
from nljax.montecarlo.levels import Index, Levels, combine_kinds, find_first_indices, group_by_kind
from nljax.montecarlo.simulate import DEFAULT_RUNS
from nljax.montecarlo.trial import MAX_CHUNKS, BlockSizes, Trial
from nljax.sampling.multinomial import split_attacks
from nljax.studies import estimator_registry as registry
from nljax.studies.cases import Design, Designs, Truths, check_nests, check_unique
from nljax.studies.estimator_registry import Estimator, Method, get_nests
from nljax.studies.measures import LIKELIHOOD_MEASURES, MEASURES, Measure
from nljax.studies.trial import Point, StudyTrial

_NON_ITERATIVE = ("closed_form", "gls")

_CELLS_PER_BLOCK, _MIN_CHUNKS = 2**23, 8
"""A non-iterative block then takes about 10 ms, which amortizes the overhead of its call."""

_SOLVER_ENTRIES_PER_CELL = 4
"""As in `gls` and `mle`. In chunks of their width, the counts reach them without a transpose."""

_NUMBERS_PER_RESULT = 150
"""For one estimator at one point, including intermediate copies."""

_OPTIMUM_STARTS = 128
"""For a custom attacker, whose optimal plan has no certificate."""


@dataclass(frozen=True)
class Experiment:
    """Its points run over attackers, designs, the γ grid and, fastest, the sample sizes."""

    truths: Truths
    designs: Designs
    samples: Int[np.ndarray, " n"]
    runs: int
    seed: int
    keep: int
    estimators: dict[str, Estimator]
    known_gamma: np.ndarray
    """One boolean, or a vector of them if it is a dimension."""
    trial: StudyTrial
    payoffs: Payoffs | None

    @classmethod
    def from_arguments(
        cls,
        model: Any,
        coverage: Any,
        samples: Any,
        *,
        share: Any = None,
        runs: Any = DEFAULT_RUNS,
        seed: Any = 0,
        estimators: Any = "closed_form",
        nests: Any = None,
        known_gamma: Any = False,
        gamma_grid: Any = None,
        measures: Any = None,
        keep: Any = 0,
        reward: Any = None,
        penalty: Any = None,
        budget: Any = 1.0,
    ) -> "Experiment":
        truths = Truths.from_arguments(model, gamma_grid)
        designs = Designs.from_arguments(coverage, share, truths)
        target_count = designs.items[0].counts_shape[1]
        estimators = registry.check_estimators(estimators)
        known_gamma = _check_known_gamma(known_gamma)
        pairs = itertools.product(estimators.items(), known_gamma.flat)
        methods = tuple(Method(label, f, bool(is_known)) for (label, f), is_known in pairs)
        keep = checks.check_count("keep", keep, minimum=0)
        measures = _check_measures(measures, truths)
        samples = checks.check_integers("samples", samples, 1, checks.MAX_SAMPLES)
        samples, runs = check_unique("samples", samples), checks.check_count("runs", runs)
        seed = checks.check_seed("seed", seed)
        trial = StudyTrial(methods, check_nests(nests, target_count), measures, keep > 0)
        payoffs = _check_payoffs(reward, penalty, budget, target_count)
        experiment = cls(
            truths, designs, samples, runs, seed, keep, estimators, known_gamma, trial, payoffs
        )
        experiment._require_memory(_NUMBERS_PER_RESULT * len(methods))
        for cases, design in itertools.product(group_by_kind(truths.kinds), designs.items):
            experiment._validate_methods(cases, design)
        experiment._require_memory(experiment.job.numbers_per_point)
        return experiment

    @property
    def shape(self) -> tuple[int, int, int, int]:
        truths = self.truths
        return len(truths.attackers), len(self.designs.items), truths.gamma_count, len(self.samples)

    @property
    def is_builtin(self) -> bool:
        """Whether it runs no user code."""
        return (
            all(map(is_nested_logit, self.truths.attackers.stacks))
            and self.trial.nests is get_nests(self.trial.nests)
            and all(method.is_builtin for method in self.trial.methods)
            and all(measure in MEASURES.values() for measure in self.trial.measures.values())
        )

    @functools.cached_property
    def job(self) -> Job:
        same_kind = np.zeros(self.truths.gamma_count * len(self.samples), int)
        kinds = combine_kinds(self.truths.attackers.kinds, self._design_levels.kinds, same_kind)
        programs = [self._build_trial(point).trace_program() for point in find_first_indices(kinds)]
        job = Job(programs, kinds, self._get_point_with_optimum, range(self.runs), self.keep)
        return job.choose_tier(self.runs)

    def get_point(self, index: Index) -> Point:
        """For a vector of points of one kind, the data that varies gets a first axis."""
        case, design, size = self._unravel_point(index)
        coverage, share = self._design_levels[design]
        attacks = split_attacks(Levels.from_stack(self.samples)[size], share)
        truth, seed = self.truths.get_truth(case), np.asarray(self.seed)
        return Point(truth, coverage, attacks, seed, self.payoffs, np.zeros(()))

    def get_best_plan(self, case: int) -> Plan:
        """The optimal plan against the truth. It is certified, unless the attacker is custom."""
        if case not in self._best_plans:
            assert self.payoffs is not None
            truth, (reward, penalty, limits) = self.truths.get_truth(case), self.payoffs
            starts = DEFAULT_START_COUNT if is_nested_logit(truth) else _OPTIMUM_STARTS
            plan = defend(truth, reward, penalty, limits.budget, starts=starts)
            self._best_plans[case] = jax.device_get(plan)
        return self._best_plans[case]

    @functools.cached_property
    def _best_plans(self) -> dict[int, Plan]:
        return {}

    @functools.cached_property
    def _design_levels(self) -> Levels:
        return self.designs.stack_levels()

    def _unravel_point(self, index: Index) -> tuple[Any, Any, Any]:
        """The indices of its case in `truths`, its design and its sample size."""
        attacker, design, grid_index, size = np.unravel_index(index, self.shape)
        return attacker * self.truths.gamma_count + grid_index, design, size

    def _get_point_with_optimum(self, index: Index) -> Point:
        if self.payoffs is None:
            return self.get_point(index)
        cases, _, _ = self._unravel_point(index)
        optima = [self.get_best_plan(case).value for case in np.ravel(cases).tolist()]
        return self.get_point(index)._replace(optimum=np.reshape(optima, np.shape(index)))

    @property
    def _is_iterative(self) -> bool:
        """Whether a run iterates, for an estimate, a measure or a plan."""
        return (
            any(method.algorithm not in _NON_ITERATIVE for method in self.trial.methods)
            or any(measure in LIKELIHOOD_MEASURES for measure in self.trial.measures.values())
            or self.payoffs is not None
        )

    def _build_trial(self, point: int) -> Trial:
        sizes = None
        if self.is_builtin:
            _, design, _ = self._unravel_point(point)
            shape = self.designs.items[design].counts_shape
            is_closed_form = all(m.algorithm == "closed_form" for m in self.trial.methods)
            entries_per_cell = 1 if is_closed_form else _SOLVER_ENTRIES_PER_CELL
            sizes = functools.partial(_choose_sizes, shape, entries_per_cell, self._is_iterative)
        return Trial.from_function(self.trial, self.get_point(point), sizes)

    def _require_memory(self, numbers_per_point: int) -> None:
        hint = "use a coarser grid" + ", or keep fewer runs" * bool(self.keep)
        if (point_count := math.prod(self.shape)) > MAX_POINTS:
            raise ValueError(
                f"This study has {point_count:,} points, over the limit of {MAX_POINTS:,}; {hint}."
            )
        nests = get_nests(self.truths.attackers[0])
        gamma_entries = 3 * len(self.truths.kinds) * (nests.count if nests else 0)
        request = f"The results at {point_count:,} points"
        require_memory(request, point_count * numbers_per_point + gamma_entries, hint, host=True)

    def _validate_methods(self, cases: Int[np.ndarray, " n"], design: Design) -> None:
        """Reject a method that cannot fit these `cases` of `truths`, which are of one kind."""
        truth, batch = self.truths.get_truth(cases[0]), self.truths.get_truth(cases)
        nests, gamma = self.trial.get_estimator_inputs(truth)
        lacks_gamma = gamma is None or np.isnan(gamma).any()
        for method in self.trial.methods:
            if method.needs_nests and nests is None:
                hint = format_hint(
                    library="nests=, or give mle an attacker to start from there",
                    command="the key nests, above [attacker]",
                )
                name = type(truth).__name__
                raise ValueError(
                    f"A {name} has no flat nests; give the estimators some with {hint}."
                )
            if method.needs_nests and method.known_gamma and lacks_gamma:
                raise ValueError("gamma cannot be known for nests that the true attacker lacks.")
            method.validate_inputs(batch, design.counts_shape, design.coverage, nests, gamma)


def _choose_sizes(shape: tuple[int, ...], entries_per_cell: int, is_iterative: bool) -> BlockSizes:
    """An iterative block is one chunk, so that it is short enough for load balancing."""
    cells = count_cells_per_run(shape)
    width = choose_chunk_width(entries_per_cell * cells)
    chunk_count = max(floor_power_of_two(_CELLS_PER_BLOCK // (width * cells)), _MIN_CHUNKS)
    return BlockSizes(width, 1 if is_iterative else min(chunk_count, MAX_CHUNKS))


def _check_measures(measures: Any, truths: Truths) -> dict[str, Measure]:
    """A custom attacker has no errors in w, c and γ, so its default is the divergence."""
    if measures is None:
        are_nested = all(isinstance(x, NestedLogit) for x in truths.attackers.stacks)
        measures = [] if are_nested else ["divergence"]
    measures = registry.resolve_functions("measure", measures, MEASURES)
    for name, function in measures.items():
        try:
            inspect.signature(function).bind("fit", "truth", "coverage")
        except TypeError:
            raise ValueError(f"The measure {name!r} must take (fit, truth, coverage).") from None
    return measures


def _check_known_gamma(value: Any) -> np.ndarray:
    flags = list(value) if np.iterable(value) else [value]
    if not all(isinstance(flag, bool | np.bool_) for flag in flags):
        raise ValueError(f"known_gamma must be true, false or a list of both, not {value!r}.")
    check_unique("known_gamma", flags)
    return np.asarray(value)


def _check_payoffs(reward: Any, penalty: Any, budget: Any, targets: int) -> Payoffs | None:
    if (reward is None) != (penalty is None):
        raise ValueError("For the defender's regret, give both reward and penalty.")
    if reward is None:
        return None
    budget = checks.check_scalar("budget", budget)
    return Payoffs.from_arguments(reward, penalty, budget, 0, 1, targets)
