"""How often 95% intervals contain the true value. Run with `python -m benchmarks.intervals`.

Each cell is the minimum hit rate of any parameter, among the runs that have an estimate.
"""

import jax
import numpy as np

import nljax as nl
from benchmarks.common import print_header, print_row

RUNS, POWERS = 2000, (3, 4, 5, 6, 7, 9)


def generate_cases():
    model, coverage = nl.examples.two_by_two()
    yield "the paper's", model, coverage
    yield "the same, γ = 1 and 4", nl.NestedLogit(model.w, model.c, [1, 4], model.nests), coverage
    model, coverage = nl.examples.random_instance([3, 3, 3], seed=5)
    yield "3×3, coverages within 0.3 to 0.5", model, 0.3 + coverage / 5


def format_min_hit_rate(estimator, model, coverage, samples):
    counts = nl.sample(jax.random.key(2027), model, coverage, samples, RUNS)
    fit = estimator(counts, coverage, model.nests)
    bounds = zip(*fit.interval(), jax.tree.leaves(model.normalized()), strict=True)
    covered = np.hstack([(low <= truth) & (truth <= high) for low, high, truth in bounds])
    failed = f" ({1 - fit.ok.mean():.1%} fail)" * (not fit.ok.all())
    return f"{covered[fit.ok].mean(0).min():.1%}{failed}"


def main():
    print_header("attacker and coverages", "estimator", *(f"1e{power}" for power in POWERS))
    for name, *case in generate_cases():
        for estimator in (nl.closed_form, nl.gls, nl.mle):
            cells = (format_min_hit_rate(estimator, *case, 10**power) for power in POWERS)
            print_row(name, estimator.__name__, *cells)


if __name__ == "__main__":
    main()
