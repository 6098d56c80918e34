"""Fit Swissmetro with one tool, and print JSON. `benchmarks.fit` runs this in each environment."""

import json
import sys
import time

import pandas as pd

MODES = {"train": 1, "swissmetro": 2, "car": 3}


def prepare_nljax(table):
    import nljax as nl

    names = {"period": "case", "target": "alternative", "attacks": "chosen"}
    model = {"nests": {"existing": ["train", "car"]}, "shared": ["time", "cost"]}
    return lambda: nl.fit(table, **names, **model, constants=["train", "car"]).log_likelihood


def to_wide_table(table):
    wide = table.assign(on=1).pivot(
        index="case", columns="alternative", values=["time", "cost", "on"]
    )
    wide.columns = ["_".join(column) for column in wide.columns]
    chosen = table[table.chosen == 1].set_index("case").alternative.map(MODES)
    return wide.fillna(0).astype(float).assign(choice=chosen.astype(int))


def prepare_biogeme(table):
    from biogeme.biogeme import BIOGEME
    from biogeme.database import Database
    from biogeme.expressions import Beta, Variable
    from biogeme.models import lognested
    from biogeme.nests import NestsForNestedLogit, OneNestForNestedLogit

    betas = {name: Beta(name, 0, None, None, 0) for name in ("time", "cost", "train", "car")}
    utility = {
        code: betas.get(mode, 0)
        + sum(betas[feature] * Variable(f"{feature}_{mode}") for feature in ("time", "cost"))
        for mode, code in MODES.items()
    }
    availability = {code: Variable(f"on_{mode}") for mode, code in MODES.items()}
    nest = OneNestForNestedLogit(Beta("mu", 1, 1, 100, 0), [1, 3], "existing")
    log_prob = lognested(
        utility, availability, NestsForNestedLogit([1, 2, 3], (nest,)), Variable("choice")
    )
    output_options = {"generate_html": False, "generate_yaml": False, "save_iterations": False}
    model = BIOGEME(Database("swissmetro", to_wide_table(table)), log_prob, **output_options)

    def run_fit():
        # A second estimate() would otherwise start at the optimum.
        model.change_init_values(dict.fromkeys(betas, 0.0) | {"mu": 1.0})
        return model.estimate().final_log_likelihood

    return run_fit


def prepare_larch(table):
    import larch as lx
    from larch import P, X

    model = lx.Model(
        lx.Dataset.construct.from_idco(to_wide_table(table), alts={v: k for k, v in MODES.items()})
    )
    for mode, code in MODES.items():
        utility = P("time") * X(f"time_{mode}") + P("cost") * X(f"cost_{mode}")
        model.utility_co[code] = utility if mode == "swissmetro" else utility + P(mode)
    model.availability_co_vars = {code: f"on_{mode}" for mode, code in MODES.items()}
    model.choice_co_code, model.compute_engine = "choice", "numba"
    model.graph.new_node(parameter="mu", children=[1, 3], name="existing")
    model.set_cap(25)

    def run_fit():
        model.pvals = "null"
        result = model.maximize_loglike(method="SLSQP", quiet=True)
        model.calculate_parameter_covariance()
        return result.loglike

    return run_fit


if __name__ == "__main__":
    tool, path, repeats = sys.argv[1:]
    run_fit = globals()[f"prepare_{tool}"](pd.read_csv(path))
    log_likelihood, wall_seconds, cpu_seconds = float(run_fit()), [], []
    for _ in range(int(repeats)):
        start_times = time.perf_counter(), time.process_time()
        run_fit()
        wall_seconds.append(time.perf_counter() - start_times[0])
        cpu_seconds.append(time.process_time() - start_times[1])
    print(json.dumps({"log_likelihood": log_likelihood, "wall": wall_seconds, "cpu": cpu_seconds}))
