"""Learn how an adversary chooses. Importing nljax turns on JAX's 64-bit mode."""

import importlib
import os
from typing import TYPE_CHECKING, Any

import jax

from nljax import dynamic, examples
from nljax.choice.attacker import Attacker
from nljax.choice.model import NestedLogit
from nljax.choice.nests import Nests
from nljax.choice.probabilities import nested_log_probs
from nljax.choice.tree_logit import TreeLogit
from nljax.defence.defend import defend
from nljax.defence.schedule import schedule
from nljax.estimators.fit import Fit, Status
from nljax.estimators.likelihood import log_likelihood
from nljax.estimators.mle import mle, mle_lbfgs
from nljax.estimators.paper.closed_form import closed_form
from nljax.estimators.paper.cramer_rao import cramer_rao
from nljax.estimators.paper.gls import gls
from nljax.estimators.pooling.pooled import pooled
from nljax.estimators.scoring import fisher_scoring
from nljax.planning import theory
from nljax.planning.design import design
from nljax.sampling.multinomial import sample

if TYPE_CHECKING:
    from nljax import plot
    from nljax.brief.page import render_brief
    from nljax.montecarlo.simulate import simulate
    from nljax.studies.sample_size import samples_needed
    from nljax.studies.study import study
    from nljax.studies.tournament import tournament
    from nljax.tables.fit import fit
    from nljax.tables.results.table_fit import TableFit, load

jax.config.update("jax_enable_x64", True)
# JAX would take 75% of every GPU at its first array, also in a process that only hands out work.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

__all__ = [
    "Attacker",
    "Fit",
    "NestedLogit",
    "Nests",
    "Status",
    "TableFit",
    "TreeLogit",
    "closed_form",
    "cramer_rao",
    "defend",
    "design",
    "dynamic",
    "examples",
    "fisher_scoring",
    "fit",
    "gls",
    "load",
    "log_likelihood",
    "mle",
    "mle_lbfgs",
    "nested_log_probs",
    "plot",
    "pooled",
    "render_brief",
    "sample",
    "samples_needed",
    "schedule",
    "simulate",
    "study",
    "theory",
    "tournament",
]


_LAZY = {
    "TableFit": "tables.results.table_fit",
    "fit": "tables.fit",
    "load": "tables.results.table_fit",
    "render_brief": "brief.page",
    "samples_needed": "studies.sample_size",
    "simulate": "montecarlo.simulate",
    "study": "studies.study",
    "tournament": "studies.tournament",
}


def __getattr__(name: str) -> Any:
    """Import pandas, xarray and Matplotlib only when they are used."""
    if name == "plot":
        return importlib.import_module("nljax.plot")
    if name in _LAZY:
        return getattr(importlib.import_module(f"nljax.{_LAZY[name]}"), name)
    raise AttributeError(f"module 'nljax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
