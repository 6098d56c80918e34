"""Score plans from attack logs. Run with `python -m benchmarks.advice [LOGS] [SEED] [PART ...]`.

A plan's score is (its true value − uniform coverage's) / (the best − uniform coverage's).
Intervals are at 90%. The parts are `worlds`, `long` and `scarce`.
"""

import contextlib
import sys
from typing import NamedTuple

import numpy as np
import pandas as pd

import nljax as nl
from benchmarks.common import build_table, print_header, print_row
from tests.references import log_worlds
from tests.references import pooled_reference as reference

SCARCE_CASES = {
    "150": {"attacks": 150},
    "1,500": {"attacks": 1500},
    "1,000,000": {"attacks": 10**6},
    "150, steady roster": {"attacks": 150, "steady": True},
    "150, slopes × 3": {"attacks": 150, "steepness": 3},
    "1,500, slopes × 3": {"attacks": 1500, "steepness": 3},
    "150, γ = 1": {"attacks": 150, "is_logit": True},
    "1,500, γ = 1": {"attacks": 1500, "is_logit": True},
    "1,000,000, γ = 1": {"attacks": 10**6, "is_logit": True},
}


class Outcome(NamedTuple):
    score: float
    rule_score: float
    """The score of coverage proportional to past attacks."""
    is_covered: float
    """Whether the interval of the gain over current coverage contains the true gain."""
    is_misleading: float
    """Whether that interval is above 0 although the true gain is negative."""


def build_payoffs(reward, penalty):
    return pd.DataFrame({"target": range(len(reward)), "reward": reward, "penalty": penalty})


def evaluate_world(world, last_periods=None, **options):
    """All fields but `rule_score` are NaN if `defend` rejects the fit."""
    optimum, baselines = world.find_best_plan(), world.make_baselines()
    rule_score = world.compute_score(baselines["all_attacks"], optimum)
    periods = slice(last_periods and -last_periods, None)
    fit = nl.fit(
        build_table(world.counts[periods], world.coverage[periods], world.nests), **options
    )
    try:
        advice = fit.defend(build_payoffs(world.reward, world.penalty), world.budget)
    except ValueError as error:
        if "no plan is made" not in str(error):
            raise
        return Outcome(np.nan, rule_score, np.nan, np.nan)
    plan, (_, low, high) = advice.coverage.to_numpy(), advice.gain.loc["current"]
    # nljax's unit is one attack under the current coverage.
    current = advice.targets.current.to_numpy()
    gain = world.compute_harm(current) - world.compute_harm(plan)
    gain /= world.compute_rate(current).sum()
    score = world.compute_score(plan, optimum)
    return Outcome(score, rule_score, low <= gain <= high, low > 0 > gain)


def report_outcomes(name, outcomes):
    table = pd.DataFrame(outcomes, dtype=float)
    score, rule_score, covered, misleading = table.mean()
    cells = f"{score:.2f}", f"{rule_score:.2f}", f"{covered:.0%}", f"{misleading:.1%}"
    print_row(name, *cells, int(table.score.isna().sum()))


def report_worlds(log_count, seed):
    print_header("world", "score", "rule", "interval covers", "misleading", "rejected")
    all_outcomes = []
    for kind in log_worlds.WORLD_KINDS:
        options = {"detection": log_worlds.DETECTION.get(kind)}
        worlds = (log_worlds.make_world(kind, seed + index, 1500) for index in range(log_count))
        outcomes = [evaluate_world(world, **options) for world in worlds]
        report_outcomes(kind, outcomes)
        all_outcomes += outcomes
    report_outcomes("all", all_outcomes)


def report_long_logs(log_count, seed):
    print_header("365 periods", "score", "rule", "interval covers", "misleading", "rejected")
    for kind in ("reactive", "control"):
        worlds = [log_worlds.make_world(kind, seed + k, 1500, 365) for k in range(log_count)]
        report_outcomes(kind, [evaluate_world(world) for world in worlds])
        report_outcomes(f"{kind}, last 52", [evaluate_world(world, 52) for world in worlds])


def sample_case_log(rng, steepness=1, is_logit=False, **options):
    truth, coverage, counts, payoffs = reference.sample_scarce_log(rng, **options)
    truth |= {"w": steepness * truth["w"], "gamma": truth["gamma"] ** (not is_logit)}
    counts = rng.multinomial(counts.sum(1), reference.compute_probs(**truth, x=coverage))
    return truth, coverage, counts, payoffs


def evaluate_scarce_log(truth, coverage, counts, payoffs):
    """The scores by default and with prevention=0, and how often `nl.pooled` covers w, c and γ."""
    budget, table = payoffs["budget"], build_table(counts, coverage, truth["nests"])
    model = nl.NestedLogit(**truth)
    payoff_table = build_payoffs(payoffs["reward"], payoffs["penalty"])
    optimum = float(nl.defend(model, **payoffs, tolerance=1e-3).value)
    uniform_coverage = np.full(len(payoff_table), budget / len(payoff_table))
    uniform_value = reference.compute_value(truth, payoffs, uniform_coverage)
    scores = np.full(2, np.nan)
    for index, prevention in enumerate([None, 0]):
        fit = nl.fit(table, prevention=prevention)
        with contextlib.suppress(ValueError):  # Counted as rejected.
            plan = fit.defend(payoff_table, budget).coverage.to_numpy()
            value = reference.compute_value(truth, payoffs, plan)
            scores[index] = (value - uniform_value) / (optimum - uniform_value)
    low, high = nl.pooled(counts, coverage, truth["nests"]).interval(0.9)
    model = model.normalized()
    w, c, gamma = (
        np.asarray((lower <= value) & (value <= upper))
        for lower, value, upper in zip(low, (model.w, model.c, model.gamma), high, strict=True)
    )
    return *scores, w.mean(), c[:-1].mean(), gamma.mean()


def report_scarce_logs(log_count, seed):
    print_header("attacks", "score", "with prevention=0", "covers w", "c", "γ", "rejected")
    for name, options in SCARCE_CASES.items():
        rng = np.random.default_rng(seed)
        logs = (sample_case_log(rng, **options) for _ in range(log_count))
        table = pd.DataFrame([evaluate_scarce_log(*log) for log in logs])
        means = table.mean()
        cells = *(f"{x:.3f}" for x in means[:2]), *(f"{x:.0%}" for x in means[2:])
        print_row(name, *cells, int(table[0].isna().sum()))


PARTS = {"worlds": report_worlds, "long": report_long_logs, "scarce": report_scarce_logs}


def main(log_count=40, seed=2027, *parts):
    for part in parts or PARTS:
        PARTS[part](int(log_count), int(seed))


if __name__ == "__main__":
    main(*sys.argv[1:])
