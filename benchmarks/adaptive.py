"""Attacks saved by a pilot, a refit and a new design. Run with `python -m benchmarks.adaptive`."""

import jax
import numpy as np

import nljax as nl
from benchmarks.common import print_header, print_row

PILOT_SAMPLES, MAIN_SAMPLES = 10**4, 10**5
"""Attacks per coverage."""


def estimate_gamma(key, sample_attacks, nests, pilot, starts):
    """Estimate γ from attacks alone: only `sample_attacks` has access to the true model."""
    pilot_key, bootstrap_key, main_key = jax.random.split(key, 3)
    samples = np.round(3 * PILOT_SAMPLES * pilot.share)
    counts = sample_attacks(pilot_key, pilot.coverage, samples)
    pilot_model = nl.gls(counts, pilot.coverage, nests).model
    # A parametric bootstrap represents the uncertainty of `pilot_model`.
    bootstrap_counts = nl.sample(bootstrap_key, pilot_model, pilot.coverage, samples, runs=16)
    design = nl.design(nl.gls(bootstrap_counts, pilot.coverage, nests).model, starts=starts)
    main_samples = np.round(3 * MAIN_SAMPLES * design.share)
    counts = np.vstack([counts, sample_attacks(main_key, design.coverage, main_samples)])
    fit = nl.gls(counts, np.vstack([pilot.coverage, design.coverage]), nests)
    assert fit.ok
    return fit.model.gamma


def measure_savings(repeats, starts=16):
    """Return the MSE of γ, the samples that the paper's coverages need for it, and the ratio."""
    truth, coverage = nl.examples.two_by_two()

    def sample_attacks(key, coverage, samples):
        return nl.sample(key, truth, coverage, samples)

    pilot = nl.design(nests=truth.nests, starts=starts)
    keys = jax.random.split(jax.random.key(0), repeats)
    estimates = (estimate_gamma(key, sample_attacks, truth.nests, pilot, starts) for key in keys)
    mse = np.mean([(gamma - truth.gamma) ** 2 for gamma in estimates])
    needed_samples = float(nl.cramer_rao(truth, coverage).gamma.mean() / mse)
    return float(mse), needed_samples, needed_samples / (PILOT_SAMPLES + MAIN_SAMPLES)


if __name__ == "__main__":
    mse, needed_samples, ratio = measure_savings(200)
    result = nl.study(*nl.examples.two_by_two(), round(needed_samples), estimators=["gls"])
    simulated_mse = result.mse.sel(parameter="gamma").item()
    assert abs(simulated_mse / mse - 1) < 0.1
    print_header("coverages", "total attacks", "mse of γ", "× fewer")
    print_row("the paper's", f"{3 * needed_samples:.2e}", f"{simulated_mse:.2e}", 1.0)
    print_row(
        "pilot, refit, redesign", f"{3 * (PILOT_SAMPLES + MAIN_SAMPLES):.2e}", f"{mse:.2e}", ratio
    )
