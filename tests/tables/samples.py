"""Tables and options that several test modules fit."""

from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.advice import build_payoffs
from benchmarks.common import build_table
from tests.references import log_worlds
from tests.references import pooled_reference as reference

ROOT = Path(__file__).parents[2]
EXAMPLES, AWKWARD = ROOT / "examples", Path(__file__).with_name("awkward")
EXTERNAL_DATA = ROOT.parent / "shared" / "data"
ATTACKS, SURVEY_PATH = EXAMPLES / "attacks.csv", EXAMPLES / "survey.csv"
PATROLS, INCIDENTS, STATIONS = (EXAMPLES / f"{n}.csv" for n in ("patrols", "incidents", "stations"))
SURVEY = pd.read_csv(SURVEY_PATH)
CHOSEN = SURVEY.period.map(SURVEY[SURVEY.attacks == 1].set_index("period").target)
TRANSIT_OPTIONS = {"period": "week", "target": "station", "nests": "line", "coverage": "hours"}
ONE_PERIOD_OPTIONS = {"nests": {"ab": ["a", "b"]}, "shared": ["x"], "constants": False}
LOGIT_OPTIONS = {"shared": ["cost", "time"], "constants": False}
SURVEY_OPTIONS = LOGIT_OPTIONS | {"nests": {"transit": ["bus", "rail"]}}
TREE_OPTIONS = LOGIT_OPTIONS | {"nests": {"transit": ["bus", "rail"], "motor": ["car", "transit"]}}


def build_one_period(attacks=(9, 16, 5), **columns):
    x = np.log([3, 4, 1])
    return pd.DataFrame({"period": 1, "target": list("abc"), "x": x, "attacks": attacks} | columns)


def sample_scarce_case(seed, attacks=150, **options):
    rng = np.random.default_rng(seed)
    truth, coverage, counts, game = reference.sample_scarce_log(rng, attacks, **options)
    payoffs = pd.DataFrame(game | {"target": range(30)}).drop(columns="budget")
    return truth, build_table(counts, coverage, truth["nests"]), game, payoffs


def build_world_log(kind, seed=0):
    world = log_worlds.make_world(kind, seed, 1500)
    table = build_table(world.counts, world.coverage, world.nests)
    return world, table, build_payoffs(world.reward, world.penalty)
