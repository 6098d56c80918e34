"""Compile the main jobs for a GPU and report their static costs. It needs no GPU.

Run with `python -m benchmarks.gpu_report DESCRIPTION [PATTERN]`, where DESCRIPTION is a file in
XLA's `GpuTargetConfigProto` text format. docs/benchmarks.md says what to install.
"""

import functools
import re
import sys
import time
from pathlib import Path
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax.experimental import topologies

import nljax as nl
from benchmarks.common import build_synthetic_log, print_row
from benchmarks.defend import sample_game
from nljax._backend import device
from nljax.montecarlo import block, runner
from nljax.montecarlo.lanes import plan_blocks
from nljax.montecarlo.trial import get_data

NO_LAUNCH_OPCODES = {"add-dependency", "after-all", "bitcast", "conditional", "constant"}
NO_LAUNCH_OPCODES |= {"get-tuple-element", "opt-barrier", "parameter", "tuple", "while"}

PAPER, PAYOFFS = nl.examples.two_by_two(), {"reward": [4, 2, 5, 3], "penalty": [-6, -3, -7, -2]}


class Cost(NamedTuple):
    """Counts each conditional's costliest branch, and one iteration if a trip count is unknown."""

    launches: int = 0
    waits: int = 0
    """Host synchronizations to read a predicate from the device."""


def parse_computations(text):
    """Map each HLO computation's name (None for the entry) to its (opcode, attributes) pairs."""
    computations, current = {}, []
    for line in text.splitlines():
        if header := re.match(r"(ENTRY )?%?([\w.\-]+) \(.*\{$", line):
            current = computations.setdefault(None if header[1] else header[2], [])
        elif operation := re.match(r"\s+(?:ROOT )?%?[\w.\-]+ = .*? ([a-z\-]+)\((.*)", line):
            current.append(operation.groups())
    return computations


def estimate_cost(program, name=None):
    launches = sum(
        op not in NO_LAUNCH_OPCODES and not op.endswith("-done") for op, _ in program[name]
    )
    total = np.array([launches, 0])
    for opcode, attributes in program[name]:
        if opcode == "while":
            body = estimate_cost(program, re.search(r"body=%?([\w.\-]+)", attributes)[1])
            trip_count = re.search(r'known_trip_count":\{"n":"(\d+)', attributes)
            total += np.multiply(int(trip_count[1]), body) if trip_count else np.add(body, [1, 1])
        elif opcode == "conditional":
            indexed_branches = re.search(r"branch_computations=\{(.*?)\}", attributes)
            boolean_branches = re.findall(r"(?:true|false)_computation=%?([\w.\-]+)", attributes)
            branches = boolean_branches or indexed_branches[1].split(",")
            costs = [estimate_cost(program, branch.strip(" %")) for branch in branches]
            total += np.add(np.max(costs, axis=0), [0, 1])
    return Cost(*total.tolist())


class ProgramCaptured(BaseException):
    """Aborts a call before it runs its program, and holds that program in `args`."""


def capture_first_block(call, *arguments, **options):
    """Return a Monte Carlo job's runs per chunk, block function and traced arguments."""

    def capture_program(job, *_):
        program, plan = job.programs[0], plan_blocks(job.programs[0], job.get_workloads()[0])
        points = np.arange(min(plan.point_count, job.point_count)) if plan.point_count > 1 else 0
        data, runs = get_data(job.get_arguments(points)), job.runs[: plan.runs_per_block]
        shape, traced = block.prepare_block(plan, data, runs, job.keep)
        raise ProgramCaptured(
            shape.width, functools.partial(block.compute_block, program, shape), traced
        )

    runner.Queue = capture_program
    try:
        call(*arguments, **options)
    except ProgramCaptured as captured:
        return captured.args


def capture_study(**options):
    return capture_first_block(nl.study, *PAPER, 10**6, **{"runs": 10**8} | options)


def capture_gamma_sweep(level_count, runs):
    """The whole grid fits in one chunk."""
    return capture_study(
        runs=runs, gamma_grid=dict.fromkeys([0, 1], np.linspace(1, 8, level_count))
    )


def capture_tournament(learner):
    return capture_first_block(nl.tournament, {"": learner}, games=1024)


def build_batch_job(function, runs, *shape):
    return runs, function, (jax.ShapeDtypeStruct((runs, *shape), float),)


def capture_table_fit():
    """Capture the maximum-likelihood search of a fit to a million periods."""
    from nljax.estimators import linear

    def capture_program(*arguments):
        arrays, static = eqx.partition(arguments, eqx.is_array)
        raise ProgramCaptured(1, lambda arrays: search(*eqx.combine(arrays, static)), (arrays,))

    search, linear._run_search = linear._run_search, capture_program
    try:
        nl.fit(build_synthetic_log([4, 3, 3], 10**6, 20)[-1], method="mle", shared=["coverage"])
    except ProgramCaptured as captured:
        return captured.args


def defend_budgets(budgets):
    return nl.defend(*sample_game(2027, 20, mixed=False)[:3], budgets, certify=False).value


def sample_counts(key):
    return nl.sample(jax.random.wrap_key_data(key), *PAPER, 10**4, runs=999_999)


JOBS = {
    "`sample`": lambda: (999_999, sample_counts, (np.zeros(2, np.uint32),)),
    "closed-form study": capture_study,
    "closed-form study, 131,073 runs": functools.partial(capture_study, runs=131_073),
    "γ grid, 8×8 points of 1,000 runs": functools.partial(capture_gamma_sweep, 8, 1000),
    "γ grid, 32×32 points of 1,000 runs": functools.partial(capture_gamma_sweep, 32, 1000),
    "γ grid, 256×256 points of 10 runs": functools.partial(capture_gamma_sweep, 256, 10),
    "`gls` study": functools.partial(capture_study, estimators="gls"),
    "`mle` study": functools.partial(capture_study, estimators="mle"),
    "study with regret": functools.partial(capture_study, **PAYOFFS),
    "`pooled`": lambda: build_batch_job(
        lambda counts: nl.pooled(counts, PAPER[1], PAPER[0]).model.w, 4096, 3, 4
    ),
    "`defend`, 20 targets": functools.partial(build_batch_job, defend_budgets, 16_384),
    "`design`": lambda: (
        1,
        lambda w: nl.design(eqx.tree_at(lambda m: m.w, PAPER[0], w)),
        (np.ones(4),),
    ),
    "`fit`, a million periods": capture_table_fit,
    "`Optimistic`": functools.partial(capture_tournament, nl.dynamic.Optimistic()),
    "`Bayesian`": functools.partial(capture_tournament, nl.dynamic.Bayesian()),
    "`Sarsa`": functools.partial(capture_tournament, nl.dynamic.Sarsa()),
}


def main(description, pattern=""):
    text = Path(description).read_text()
    topology = topologies.get_topology_desc(platform="cuda", target_config=text, topology="1x1x1")
    sharding = jax.sharding.make_single_device_sharding(topology.devices[0])
    # Select nljax's GPU code paths, with the 75% of memory that JAX preallocates.
    memory = int(re.search(r"device_memory_size: *(\d+)", text)[1])
    device.get_platform = lambda: "gpu"
    device.get_memory_statistics = lambda: {"bytes_limit": memory * 3 // 4}

    header = [
        "job",
        "runs at once",
        "launches",
        "host waits",
        "scatters",
        "temporary MB",
        "compile, s",
    ]
    print_row(*header)
    print_row(*["---"] * len(header))
    for name, job in JOBS.items():
        if re.search(pattern, name):
            runs, function, arguments = job()
            start_time = time.perf_counter()
            shapes = jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments
            )
            executable = jax.jit(function).lower(*shapes).compile()
            seconds = time.perf_counter() - start_time
            program = parse_computations(executable.as_text())
            scatters = sum(op == "scatter" for body in program.values() for op, _ in body)
            temporary_mb = round(executable.memory_analysis().temp_size_in_bytes / 1e6)
            counts = runs, *estimate_cost(program), scatters, temporary_mb
            print_row(name, *(f"{count:,}" for count in counts), seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
