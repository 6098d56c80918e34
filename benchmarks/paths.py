"""Each public function on a small and a large input. Run `python -m benchmarks.paths [PATTERN]`.

Every case has a new process with the defaults and nothing cached, and is called there twice.
"""

import multiprocessing
import os
import re
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import jax
import numpy as np

import nljax as nl
from benchmarks.common import COLD_START_ENV, build_table, print_header, print_row, time_call
from nljax import dynamic

SEED, ATTACKS = 4099, 10**9
NESTS = {"small": [3, 2], "large": np.random.default_rng(SEED).integers(2, 40, 50).tolist()}
LAYERS = {"small": (1, 3, 3), "large": (1, *[50] * 6)}
PERIODS, DISTRICTS = 12, 3


class CustomAttacker(nl.Attacker):
    """A user-defined attacker, with a parameter for each target."""

    slope: float
    intercept: jax.Array

    def log_probs(self, coverage):
        return jax.nn.log_softmax(self.intercept - self.slope * coverage**0.5)


class Case:
    """Builds the arguments of a case before its timing starts."""

    def __init__(self, size):
        self.size, self.key, self.rng = size, jax.random.key(SEED), np.random.default_rng(SEED)
        self.model, coverage = nl.examples.random_instance(NESTS[size], seed=SEED)
        self.coverage, self.nests = np.array(coverage), self.model.nests
        self.target_count = self.nests.targets
        self.payoffs = 1 + self.coverage[0], -1 - 5 * self.coverage[1], self.target_count / 4
        self.districts = np.arange(self.target_count) % DISTRICTS
        self.custom_attacker = CustomAttacker(1.0, np.zeros(self.target_count))

    def sample_counts(self, attacks=ATTACKS, model=None):
        probs = (model or self.model).probs(self.coverage)
        return self.rng.multinomial(attacks, probs), self.coverage

    def sample_few_counts(self):
        """About ten attacks on each target."""
        return *self.sample_counts(3 * self.target_count), self.nests

    def sample_log(self):
        coverage = self.rng.uniform(size=(PERIODS, self.target_count))
        counts = self.rng.multinomial(self.target_count, self.model.probs(coverage))
        return build_table(counts, coverage, self.nests.of_target)

    def build_payoffs(self):
        import pandas as pd

        reward, penalty, _ = self.payoffs
        return pd.DataFrame(
            {"target": range(self.target_count), "reward": reward, "penalty": penalty}
        )

    def build_tree(self):
        """The same nests, with each even one inside the next."""
        members, gamma = {}, {}
        for nest in range(self.nests.count):
            members[f"n{nest}"] = np.flatnonzero(self.nests.of_target == nest).tolist()
            members[f"n{nest}"] += [f"n{nest - 1}"] if nest % 2 else []
            gamma[f"n{nest}"] = 1.5 if nest % 2 else 3
        return nl.TreeLogit(self.model.w, self.model.c, gamma, members)

    def sample_game(self, rationality=None):
        game, theta = dynamic.random_game(self.key, LAYERS[self.size], 4, 3, 3)
        return game, dynamic.Quantal(theta, rationality) if rationality else theta


def differentiate_gamma(counts, coverage, nests):
    return jax.grad(lambda counts: nl.mle(counts, coverage, nests).model.gamma[0])(1.0 * counts)


def bind_play(case, learner, rationality=None):
    return partial(dynamic.play, case.key, *case.sample_game(rationality), learner)


CALLS = {
    "log_likelihood": lambda case: partial(nl.log_likelihood, case.model, *case.sample_counts()),
    "sample, 1,000 runs": lambda case: partial(
        nl.sample, case.key, case.model, case.coverage, ATTACKS, 1000
    ),
    "closed_form": lambda case: partial(nl.closed_form, *case.sample_counts(), case.nests),
    "gls": lambda case: partial(nl.gls, *case.sample_counts(), case.nests),
    "mle": lambda case: partial(nl.mle, *case.sample_counts(), case.nests),
    "grad of mle": lambda case: partial(differentiate_gamma, *case.sample_counts(), case.nests),
    "mle, custom attacker": lambda case: partial(
        nl.mle, *case.sample_counts(), case.custom_attacker
    ),
    "mle, TreeLogit": lambda case: partial(
        nl.mle, *case.sample_counts(model=case.build_tree()), case.build_tree()
    ),
    "profile interval": lambda case: (
        nl.gls(*case.sample_counts(100 * case.target_count), case.nests).interval
    ),
    "pooled": lambda case: partial(nl.pooled, *case.sample_few_counts()),
    "draws, 64": lambda case: partial(nl.pooled(*case.sample_few_counts()).draws, case.key, 64),
    "study, with measures": lambda case: partial(
        nl.study,
        case.model,
        case.coverage,
        ATTACKS,
        runs=1000,
        measures=["deviation", "divergence"],
    ),
    "design": lambda case: partial(nl.design, case.model, budget=case.target_count / 4),
    "samples_needed": lambda case: partial(nl.samples_needed, case.model, case.coverage),
    "defend": lambda case: partial(nl.defend, case.model, *case.payoffs),
    "defend, groups": lambda case: partial(
        nl.defend,
        case.model,
        *case.payoffs,
        groups=case.districts,
        group_upper=case.target_count / 10,
    ),
    "defend, custom attacker": lambda case: partial(nl.defend, case.custom_attacker, *case.payoffs),
    "schedule, groups": lambda case: partial(
        nl.schedule, case.key, case.coverage[0], 365, groups=case.districts
    ),
    "fit": lambda case: partial(nl.fit, case.sample_log()),
    "advice": lambda case: partial(
        nl.fit(case.sample_log()).defend,
        case.build_payoffs(),
        case.target_count / 4,
        deterrence=False,
    ),
    "held_out": lambda case: partial(nl.fit(table := case.sample_log()).held_out, table),
    "solve": lambda case: partial(dynamic.solve, *case.sample_game()),
    "solve, Quantal": lambda case: partial(dynamic.solve, *case.sample_game(20)),
    "play, Optimistic": lambda case: bind_play(case, dynamic.Optimistic()),
    "play, Bayesian": lambda case: bind_play(case, dynamic.Bayesian()),
    "play, NoiseAware": lambda case: bind_play(case, dynamic.NoiseAware(), 20),
}


def measure_case(name, size):
    function = CALLS[name](Case(size))
    first_seconds, second_seconds = (time_call(function, repeats=1)[0] for _ in range(2))
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return first_seconds, 1e3 * second_seconds, peak_gb


def main(pattern=""):
    os.environ.update(COLD_START_ENV)
    cells = "first call, s", "second, ms", "peak, GB"
    print_header(
        "call", *(f"{sum(nests)} targets: {cell}" for nests in NESTS.values() for cell in cells)
    )
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for name in filter(re.compile(pattern).search, CALLS):
            results = [pool.submit(measure_case, name, size).result() for size in NESTS]
            print_row(name, *np.ravel(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
