"""`TableFit`, the result of `nl.fit`."""

import dataclasses
import math
import os
import textwrap
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nljax.choice.tree import Tree
from nljax.escaping import escape_controls, escape_multiline
from nljax.hints import format_hint, format_option
from nljax.storage import write_atomically
from nljax.tables.advice.advisor import Advisor
from nljax.tables.advice.assumptions import Prevention, Slope
from nljax.tables.advice.new_targets import TargetSpreads
from nljax.tables.advice.summary import Advice
from nljax.tables.fitting.attack_log import AttackLog
from nljax.tables.fitting.cross_validation import cross_validate
from nljax.tables.fitting.draws import Draws
from nljax.tables.fitting.options import FitOptions
from nljax.tables.fitting.prediction import Predictor
from nljax.tables.fitting.specification import CONSTANT
from nljax.tables.readers.columns import find_coverage_feature
from nljax.tables.readers.files import Source
from nljax.tables.readers.panel import Panel
from nljax.tables.readers.payoffs import PayoffTable, read_payoffs, read_plan, read_target_features
from nljax.tables.results.covariance import compute_posterior_covariance
from nljax.tables.results.serialization import encode_fields, read_fields

_MAX_PRINTED_ROWS = 120
"""A pooled report with more coefficients than this shows the first and the last few."""


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class TableFit:
    """The model that `fit` estimated from a table, with its errors, predictions and plans."""

    coefficients: pd.DataFrame
    """`estimate`, `stderr`, `robust_stderr` and perhaps `clustered_stderr`."""
    gamma: pd.DataFrame
    """By nest: the same, the same for 1/γ (`inverse`), `estimated`, and the `bound` it is on."""
    utility: pd.DataFrame
    """Each target's coefficient on each feature, and its constant."""
    calibration: pd.DataFrame
    nests: list[str]
    """Each target's innermost nest."""
    columns: dict[str, Any]
    log_likelihood: float
    parameters: int
    attacks: float
    periods: int
    logit_test: dict[str, Any] | None
    """The likelihood-ratio test against the multinomial logit: `statistic`, `df` and `p_value`."""
    notes: list[str]
    ok: bool
    method: str = "mle"
    mean_slope: Slope | None = None
    """With `dispersion`, `findings` and `draws`, for a pooled fit."""
    dispersion: float | None = None
    findings: list[str] = dataclasses.field(default_factory=list)
    draws: Draws | None = None
    usual: pd.DataFrame | None = None
    """Each feature's mean at each target. Like `options`, it is missing from files of format 1."""
    options: dict[str, Any] | None = None
    coverage_is_share: bool = True
    parents: dict[str, str] = dataclasses.field(default_factory=dict)
    """The parent of each inner nest."""
    covariances: dict[str, pd.DataFrame] | None = None
    """A maximum-likelihood fit's, for each column of standard errors in `coefficients`."""
    prevention: Prevention | None = None
    """With the fields below, for a pooled fit. Files before format 4 lack them."""
    horizon: int | None = None
    """The number of periods that `utility` forecasts. None if the fit has no drift."""
    attacks_per_period: float | None = None
    """Including those that were not recorded."""
    target_spreads: TargetSpreads | None = None

    @property
    def detection(self) -> float | None:
        """The stated fraction of attacks that are recorded without a patrol."""
        return (self.options or {}).get("detection")

    @property
    def covariance(self) -> pd.DataFrame:
        """Of the coefficients and each learned γ, such as "gamma:rail". It goes with `stderr`."""
        if self.draws is not None:
            tables = self.utility, self.coefficients, self.gamma
            return compute_posterior_covariance(self.draws, *tables)
        if self.covariances is None:
            raise ValueError("This fit is from a file that holds no covariance; fit it again.")
        return self.covariances["stderr"]

    @property
    def aic(self) -> float:
        return 2 * self.parameters - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        """With each attack as one observation."""
        return self.parameters * math.log(self.attacks) - 2 * self.log_likelihood

    @property
    def targets(self) -> list[str]:
        return self.utility.index.tolist()

    @property
    def features(self) -> list[str]:
        return self.utility.columns[:-1].tolist()

    @property
    def model(self) -> Any:
        """The attacker, for `study`, `design` and `defend`; targets are in `targets`' order.

        It is a `NestedLogit`, or a `TreeLogit` if some nest lies in another.
        """
        return self.attacker()

    def attacker(self, table: Source | None = None, *, decimal: str | None = None) -> Any:
        """The attacker when its features other than coverage are those in a table of targets."""
        advisor, covariates = self._build_advisor(), {}
        if names := advisor.covariates:
            if table is None:
                hint = format_hint(
                    library="give each target's value with attacker(table)",
                    command="fit again without it, or write out the attacker's w and c",
                )
                raise ValueError(f"This fit also has the feature {names[0]!r}; {hint}.")
            columns = self.columns | {"decimal": decimal}
            panel = read_target_features(table, columns, self.targets, names)
            covariates = advisor.read_covariates(panel)
        unchecked = advisor.build_attackers(covariates)
        return type(unchecked)(unchecked.w, unchecked.c, unchecked.gamma, unchecked.nests)

    def plausible(self, features: Any) -> Any:
        """A pooled fit's draws as a batch of attackers, or a maximum-likelihood fit's one attacker.

        `features` maps each feature other than coverage to its value at each target.
        """
        advisor = self._build_advisor()
        for name in advisor.covariates:
            if not hasattr(features, "keys") or name not in features:
                raise ValueError(f"features must map {name!r} to its value at each target.")
        return advisor.build_attackers(features, self.draws)

    def defend(
        self,
        payoffs: Source,
        budget: float | int = 1.0,
        *,
        deterrence: bool = True,
        decimal: str | None = None,
    ) -> Advice:
        """The coverage with the best mean value against the fit's plausible attackers.

        Args:
            payoffs: A row per target, with `reward`, `penalty` and the fit's other features. It
                may also have `lower`, `upper`, `group`, `group_lower` and `group_upper`, and
                `available`, in which 0 closes a target to coverage and to attacks. A row for a
                target that is not in the log adds it, and must name its nest.
            budget: The maximum total coverage: the number of patrols on an average day.
            deterrence: Plan only against attackers whose mean slope is negative, and reject a log
                that does not show deterrence.
        """
        advisor, payoff_table = self._read_payoffs(payoffs, decimal)
        return advisor.make_advice(payoff_table, budget, deterrence)

    def evaluate_plan(
        self,
        payoffs: Source,
        plan: Source,
        budget: float | int | None = None,
        *,
        deterrence: bool = True,
        decimal: str | None = None,
    ) -> Advice:
        """The advice of `defend`, with your plan beside it under the name `proposed`.

        Args:
            plan: A row for each target that gets coverage, with its `coverage` as a share.
            budget: For the optimized plan; by default what your plan uses.
        """
        advisor, payoff_table = self._read_payoffs(payoffs, decimal)
        proposed = read_plan(plan, self.columns | {"decimal": decimal}, payoff_table)
        total = proposed.sum() if budget is None else budget
        return advisor.make_advice(payoff_table, total, deterrence, proposed)

    def held_out(
        self,
        table: Source,
        folds: int = 5,
        *,
        incidents: Source | None = None,
        decimal: str | None = None,
    ) -> pd.DataFrame:
        """The log-likelihood of periods that were left out of the fit; higher is better.

        The rows are this model, the same with every γ at 1, and each target's past share.
        """
        if self.options is None:
            raise ValueError("This fit is from a file of format 1, which lacks its options; refit.")
        if self.columns["incidents"] != (incidents is not None):
            raise ValueError("Give held_out incidents if, and only if, the fit had them.")
        columns, options = self._get_log_columns(decimal), FitOptions(**self.options)
        log = AttackLog.from_table(table, incidents, columns, options)
        return cross_validate(log, self.method, folds)

    def predict(self, table: Source, *, decimal: str | None = None) -> pd.DataFrame:
        """Each row's `probability` and `utility`, and its period's `logsum`, in the table's order.

        A frame's index is kept. If no coefficient belongs to one target, the table may hold new
        targets. Each forms a singleton nest, unless the nest column names one of the fit's nests.
        """
        predictor, panel = self._read_panel(table, decimal)
        return predictor.predict_rows(panel)

    def elasticities(
        self, table: Source, feature: str = "coverage", *, decimal: str | None = None
    ) -> pd.DataFrame:
        """The % change in attacks on each column's target when the row's has 1% more of a feature.

        Attacks are summed over the table's periods, which count equally.
        """
        if feature == self.columns["coverage"]:
            feature = find_coverage_feature(self.features) or feature
        predictor, panel = self._read_panel(table, decimal)
        return predictor.compute_elasticities(panel, feature)

    @property
    def predictor(self) -> Predictor:
        tree = Tree.from_parents(self.nests, self.parents)
        return Predictor(self.utility, self.gamma.inverse, tree, self.columns)

    @property
    def _nest_column(self) -> str:
        nests = self.options and self.options["nests"]
        return nests if isinstance(nests, str) else "nest"

    def _get_log_columns(self, decimal: str | None) -> dict[str, Any]:
        """A table in the log's layout has the log's decimal mark, unless `decimal` is set."""
        return self.columns | ({} if decimal is None else {"decimal": decimal})

    def _read_panel(self, table: Source, decimal: str | None) -> tuple[Predictor, Panel]:
        predictor = self.predictor._replace(columns=self._get_log_columns(decimal))
        allows_new_targets = self.coefficients.index.isin(self.features).all()
        nest_column = self._nest_column if allows_new_targets else None
        is_share = self.coverage_is_share and self.usual is not None
        return predictor.read_panel(table, nest_column, is_share)

    def _read_payoffs(self, table: Source, decimal: str | None) -> tuple[Advisor, PayoffTable]:
        advisor = self._build_advisor()
        columns = self.columns | {"decimal": decimal, "nest": self._nest_column}
        nests = None if self.target_spreads is None else self.gamma.index.tolist()
        return advisor, read_payoffs(table, columns, self.targets, advisor.covariates, nests)

    def _build_advisor(self) -> Advisor:
        if cause := self._find_attacker_problem():
            raise ValueError(f"This fit describes no attacker to plan against, since {cause}.")
        return Advisor(
            predictor=self.predictor,
            gamma=self.gamma.estimate,
            options=self.options or {},
            feature_means=self.usual,
            attacks_per_period=self.attacks_per_period or self.attacks / self.periods,
            horizon=self.horizon,
            draws=self.draws,
            mean_slope=self.mean_slope,
            prevention=self.prevention,
            target_spreads=self.target_spreads,
        )

    def _find_attacker_problem(self) -> str | None:
        if find_coverage_feature(self.features) is None:
            return "it has no feature called 'coverage'; fit again with one, shared or per target"
        if not self.coverage_is_share:
            option = format_option("full_coverage")
            return f"its coverage lies outside 0 to 1; fit again with {option}"
        if not self.ok:
            return "its search did not converge; pool the targets, fix γ, or add data"
        if len(unattacked := self.utility.index[np.isinf(self.utility[CONSTANT].to_numpy())]):
            return (
                f"it takes {unattacked[0]!r}, which was never attacked, to be safe even without "
                "coverage; fit again with the method 'pooled'"
            )
        if (self.gamma.estimate <= 0).any():
            nest = self.gamma.estimate.idxmin()
            return f"the gamma of {nest!r} is negative; fit again with gamma within bounds"
        return None

    def summary(self) -> str:
        """The report that `nljax fit` prints."""
        headers = {
            "stderr": "posterior s.d." if self.method == "pooled" else "Hessian s.e.",
            "robust_stderr": "robust s.e.",
            "clustered_stderr": "clustered s.e.",
        }
        gamma = self.gamma.loc[self.gamma.estimated | (self.gamma.estimate != 1)]
        columns = self.coefficients.columns
        mu = gamma[["inverse", *(f"inverse_{k}" for k in columns[1:])]].set_axis(columns, axis=1)
        gamma_rows = gamma[columns].add_prefix("γ:", axis=0), mu.add_prefix("1/γ:", axis=0)
        table = pd.concat([self.coefficients, *gamma_rows])
        table = table.rename(index=escape_controls, columns=headers)
        is_truncated = self.method == "pooled" and len(table) > _MAX_PRINTED_ROWS
        style = {"float_format": "{:.5g}".format, "na_rep": "-", "col_space": 10}
        lines = [
            f"{self.attacks:,.10g} attacks on {len(self.targets):,} targets in "
            f"{self.periods:,} periods",
            *(textwrap.fill(finding, 100) for finding in self.findings),
            "",
            table.to_string(max_rows=20 if is_truncated else None, **style),
            *[f"The fit's JSON has all {len(table):,} rows."] * is_truncated,
            "",
            f"log-likelihood {self.log_likelihood:.3f}, AIC {self.aic:.1f}, BIC {self.bic:.1f}",
        ]
        if test := self.logit_test:
            caveat = " (allowing for γ's bound)" * test["one_sided"]
            lines.append(
                f"against the multinomial logit: likelihood ratio {test['statistic']:.2f} on "
                f"{test['df']} d.f., p = {test['p_value']:.2g}{caveat}"
            )
        return escape_multiline("\n".join(lines + self.notes))

    __repr__ = summary

    def to_json(self) -> str:
        return encode_fields(dict(vars(self), aic=self.aic, bic=self.bic))

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write versioned JSON, which `nl.load` reads."""
        if not isinstance(path, str | os.PathLike):
            raise ValueError(f"save needs a file's path, not a {type(path).__name__}.")
        if Path(path).exists() and not overwrite:
            raise ValueError(f"{path} exists already; choose another name, or pass overwrite=True.")
        write_atomically(Path(path), self.to_json().encode())


def load(path: str | os.PathLike[str]) -> TableFit:
    """A fit that `TableFit.save` or `nljax fit` wrote."""
    return TableFit(**read_fields(path, [field.name for field in dataclasses.fields(TableFit)]))
