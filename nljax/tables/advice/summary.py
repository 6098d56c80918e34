"""A plan from a fit, with its value beside that of today's coverage."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from nljax import checks
from nljax.checks import Numbers
from nljax.tables.advice.game import Game
from nljax.tables.fitting.diagnostics import join_names
from nljax.tables.fitting.draws import INTERVAL_QUANTILES
from nljax.tables.readers.payoffs import PayoffTable


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Advice:
    """A plan from a table's fit, compared with current, uniform and any proposed coverage."""

    coverage: pd.Series
    """The plan, by target."""
    value: pd.DataFrame
    """The expected utility for each of today's attacks under the `plan`, the log's `current`
    coverage, `uniform` coverage and any `proposed` one: its `mean`, and a 90% interval from `low`
    to `high`, which is NaN for a maximum-likelihood fit. A prevented attack counts as 0."""
    gain: pd.DataFrame
    """The same for how much better the plan is than each of the others."""
    proposed_gain: pd.Series | None
    """The same for how much better the proposed coverage is than the current one."""
    incidents: pd.DataFrame | None
    """The same for the attacks in a period that the plan has `prevented`, or `moved` to another
    target, compared with the current coverage. None if the fit does not hold that coverage."""
    targets: pd.DataFrame
    """Each target's `current`, `planned` and any `proposed` coverage, and its share of attacks."""
    groups: list[str] | None
    """Each target's group, for `nl.schedule`."""
    budget: float
    assumptions: list[str]
    """The assumptions behind the figures, as sentences."""
    closed_targets: list[str]
    """The targets with `available` = 0. Their coverage and their share of attacks are 0."""
    new_targets: list[str]
    """The targets of the payoffs that are not in the log."""
    unused_columns: list[str]
    """The columns of the payoffs that have no effect on the plan."""
    _game: Game

    def by_budget(self, budgets: Numbers) -> pd.DataFrame:
        """The `mean`, `low` and `high` of the best plan's value at each of these budgets."""
        budgets = np.atleast_1d(checks.check_finite("budgets", budgets))
        values = self._game.compute_values(self._game.optimize_coverage(budgets, tolerance=3e-3))
        return _summarize_draws(values, pd.Index(budgets, name="budget"))

    def least_budget(self) -> float:
        """The smallest budget that satisfies the lower limits."""
        return float(self._game.build_limits(self.budget).min_coverage.sum())

    def summary(self) -> str:
        """The report that `nljax defend` prints."""
        scope = " of the open targets" if self.closed_targets else ""
        totals = self.targets.sum()
        descriptions = {
            "plan": f"the plan, which uses {totals.planned:.3g}",
            "current": f"the log's average coverage{scope}, which uses {totals.current:.3g}",
            "uniform": "uniform coverage within the same limits",
            "proposed": f"the proposed coverage, which uses {totals.get('proposed', 0):.3g}",
        }
        lines = ["The expected utility of an attack, to the defender:"]
        lines += [
            f"  {_format_estimate(row)} under {descriptions[str(name)]}"
            for name, row in self.value.dropna(how="all").iterrows()
        ]
        lines += [
            f"The plan gains {_format_estimate(row)} over {name} coverage."
            for name, row in self.gain.dropna(how="all").iterrows()
        ]
        if self.proposed_gain is not None:
            gain = _format_estimate(self.proposed_gain)
            lines.append(f"The proposed coverage gains {gain} over current coverage.")
        if self.incidents is not None:
            lines += [
                f"Attacks {name} in a period, versus current coverage: {_format_estimate(row)}."
                for name, row in self.incidents.iterrows()
                if row.any()
            ]
        if self.value.low.isna().all():
            lines.append(
                "These figures treat the fit's estimates as exact, so they overstate the plan's "
                "value. A pooled fit gives intervals."
            )
        lists = {
            "Closed targets, with no coverage and no attacks": self.closed_targets,
            "New targets, taken to be like the others of their nest": self.new_targets,
        }
        lines += [f"{k}: {join_names(map(repr, v))}." for k, v in lists.items() if v]
        if unused := ", ".join(map(repr, self.unused_columns)):
            lines.append(f"Unused columns of the payoffs: {unused}.")
        return "\n".join(lines)

    __repr__ = summary


def _format_estimate(row: pd.Series) -> str:
    mean, low, high = row
    return f"{mean:.3g}" + f" (90% interval {low:.3g} to {high:.3g})" * bool(np.isfinite(low))


class Context(NamedTuple):
    """What advice takes from the fit, besides its attackers."""

    current_coverage: Float[np.ndarray, " N"] | None
    """None for a fit that does not hold its log's average coverage."""
    attacks_per_period: float
    assumptions: list[str]


def build_advice(
    game: Game,
    budget: Any,
    payoffs: PayoffTable,
    context: Context,
    proposed: Float[np.ndarray, " N"] | None = None,
) -> Advice:
    budget, available = float(checks.check_scalar("budget", budget)), payoffs.available
    plan, current = game.optimize_coverage(budget), context.current_coverage
    has_current = current is not None
    by_name = {
        "plan": plan,
        "current": current[available] if has_current else plan,
        "uniform": game.compute_uniform_coverage(budget),
    }
    if proposed is not None:
        by_name["proposed"] = proposed[available]
    names, coverages = pd.Index(by_name), np.stack(list(by_name.values()))
    mask = np.where((names == "current") & (not has_current), np.nan, 1)
    values, rates = game.compute_values(coverages) * mask, game.compute_rates(coverages)

    index = pd.Index(payoffs.panel.targets, name="target")
    shares = (rates / rates.sum(-1, keepdims=True)).mean(0)
    coverage_table, share_table = (
        pd.DataFrame(array.T, index[available], names).reindex(index, fill_value=0) * mask
        for array in (coverages, shares)
    )
    columns = {"current": "current", "plan": "planned"}
    columns |= {} if proposed is None else {"proposed": "proposed"}
    targets = {column: coverage_table[name] for name, column in columns.items()}
    targets |= {f"{column}_share": share_table[name] for name, column in columns.items()}

    proposed_gain = None
    if proposed is not None and has_current:
        proposed_gain = _summarize_draws(values[:, -1:] - values[:, 1:2], names[-1:]).iloc[0]
    changes = context.attacks_per_period * (rates[:, 0] - rates[:, 1])
    return Advice(
        coverage=pd.Series(coverage_table["plan"], name="coverage"),
        value=_summarize_draws(values, names),
        gain=_summarize_draws(values[:, :1] - values[:, 1:], names[1:]),
        proposed_gain=proposed_gain,
        incidents=_summarize_incidents(changes) if has_current else None,
        targets=pd.DataFrame(targets),
        groups=payoffs.groups,
        budget=budget,
        assumptions=context.assumptions,
        closed_targets=index[~available].tolist(),
        new_targets=[name for name in index[available] if name in payoffs.new_nests],
        unused_columns=payoffs.unused_columns,
        _game=game,
    )


def _summarize_incidents(changes: Float[np.ndarray, "draws N"]) -> pd.DataFrame:
    """What some targets lose and others gain has moved. The net decrease is prevented."""
    increase, decrease = np.maximum(changes, 0).sum(1), np.maximum(-changes, 0).sum(1)
    # In a draw with no prevention the two differ by rounding alone.
    prevented = np.where(np.isclose(decrease, increase, rtol=1e-9, atol=0), 0, decrease - increase)
    counts = np.column_stack([prevented, np.minimum(increase, decrease)])
    return _summarize_draws(counts, pd.Index(["prevented", "moved"]))


def _summarize_draws(values: Float[np.ndarray, "draws n"], index: pd.Index) -> pd.DataFrame:
    interval = np.quantile(values, INTERVAL_QUANTILES, axis=0) * (1 if len(values) > 1 else np.nan)
    return pd.DataFrame(np.vstack([values.mean(0), interval]).T, index, ["mean", "low", "high"])
