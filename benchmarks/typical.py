"""A typical script, which prints the seconds of each step. `benchmarks.first_calls` runs it."""

import json
import sys
import time

start_time, seconds, answers = time.perf_counter(), {}, {}


def record_step(name, answer):
    global start_time
    answers[name] = [float(number) for number in answer]
    seconds[name], start_time = time.perf_counter() - start_time, time.perf_counter()


import jax  # noqa: E402
import numpy as np  # noqa: E402

import nljax as nl  # noqa: E402

record_step("import", [])
model, coverage = nl.examples.random_instance([2, 5, 3], seed=7)
reward, penalty = np.linspace(1, 5, 10), np.linspace(-7, -2, 10)
for runs in (100, 2000):
    counts = nl.sample(jax.random.key(0), model, coverage, 10**8, runs=runs)
    record_step(f"sample, {runs} runs", np.mean(np.asarray(counts), (0, 1)))
    for estimator in (nl.closed_form, nl.gls, nl.mle):
        fit = estimator(counts, coverage, model.nests)
        record_step(f"{estimator.__name__}, {runs} runs", np.median(np.asarray(fit.model.gamma), 0))
record_step("error bars", np.median(np.asarray(fit.stderr.gamma), 0))
result = nl.study(model, coverage, [10**6, 10**8], estimators=["closed_form", "gls"])
record_step("study", result.mse.sel(samples=10**8).values.ravel())
record_step("design", [nl.design(model).trace])
record_step("defend", [nl.defend(model, reward, penalty).value])
json.dump({"seconds": seconds, "answers": answers}, sys.stdout)
