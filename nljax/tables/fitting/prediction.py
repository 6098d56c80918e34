"""Choice probabilities and elasticities for a table of periods, which may have new targets."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Float

from nljax._backend.compilation import cached_jit
from nljax._backend.device import require_memory
from nljax.choice.tree import Tree
from nljax.estimators.linear import LinearUtility, Periods
from nljax.tables.fitting.attack_log import build_panel, is_outside_unit_interval, read_rows
from nljax.tables.fitting.specification import CONSTANT, read_target_nests
from nljax.tables.readers import labels, levels
from nljax.tables.readers.cells import Table
from nljax.tables.readers.columns import as_list, is_coverage
from nljax.tables.readers.files import Source
from nljax.tables.readers.header import normalize_name
from nljax.tables.readers.panel import Panel

_MIN_CONSTANT = -1e4
"""A finite substitute for a constant of −∞. Its exponential underflows to 0."""


class Predictor(NamedTuple):
    utility: pd.DataFrame
    """Each target's coefficient on each feature, and last its constant."""
    mu: pd.Series
    """1/γ by nest."""
    nests: Tree
    columns: Mapping[str, Any]

    @property
    def features(self) -> list[str]:
        return self.utility.columns[:-1].tolist()

    def read_panel(
        self, table: Source, nest_column: str | None, is_coverage_share: bool
    ) -> tuple["Predictor", Panel]:
        """Also return the predictor for the table's targets. New targets need a `nest_column`."""
        categorical, numeric = levels.split_source_columns(self.features, self.columns["levels"])
        nests = [name for name in as_list(nest_column) if name not in categorical]
        optional = [self.columns["available"], *nests]
        rows = read_rows(table, self.columns, numeric, [*categorical, *nests], optional=optional)
        predictor = self if nest_column is None else self._add_new_targets(rows, nest_column)
        panel = build_panel(rows, self.columns, self.features, predictor.utility.index.tolist())
        for name in filter(is_coverage, self.features if is_coverage_share else []):
            is_invalid = is_outside_unit_interval(panel.table.numbers[name])
            message = "has a coverage outside 0 to 1; give it as the fitted log did"
            panel.reject_rows(is_invalid & panel.read_available_rows(optional[0]), message)
        return predictor, panel

    def _add_new_targets(self, rows: Table, nest_column: str) -> "Predictor":
        """Each joins the nest that its rows name, or else a singleton nest."""
        column = rows.labels[self.columns["target"]]
        known = set(map(normalize_name, self.utility.index))
        names = labels.sort_distinct(column.categories)
        if not (new_targets := [name for name in names if normalize_name(name) not in known]):
            return self
        targets, nests = [*self.utility.index, *new_targets], list(map(str, self.nests.labels))
        new_nests = {}
        if nest_column in rows.labels:
            target = labels.encode_labels(column, "target", targets)
            is_new = target >= len(known)
            new_nests = read_target_nests(target[is_new], rows.labels[nest_column][is_new], targets)
        target_nests: list[Any] = [nests[nest] for nest in self.nests.index]
        for index in range(len(known), len(targets)):
            # A new nest with one target needs no γ, but a name close to a known one is a typo.
            must_exist = (nest := new_nests.get(index)) and (
                list(new_nests.values()).count(nest) > 1
                or get_close_matches(normalize_name(nest), map(normalize_name, nests), 1, 0.8)
            )
            label = nests[labels.find_index("nest", nest, nests)] if must_exist else index
            target_nests.append(label)
        tree = Tree.from_parents(target_nests, self.nests.parents)
        return self._replace(utility=self.utility.reindex(targets).ffill(), nests=tree)

    def predict_rows(self, panel: Panel) -> pd.DataFrame:
        periods, cell = self._build_periods(panel), (panel.period, panel.target)
        utility, (log_probs, logsum) = jax.device_get(
            self._model.compute_choices_in_chunks(periods)
        )
        is_available = np.asarray(periods.available)[cell]
        is_excluded = np.isinf(self.utility[CONSTANT].to_numpy())[panel.target]
        names = [*as_list(self.columns["period"]), self.columns["target"]]
        columns = {name: np.asarray(panel.table.labels[name]) for name in names} | {
            "probability": np.where(is_available, np.exp(log_probs[cell]), 0),
            "utility": np.select([~is_available, is_excluded], [np.nan, -np.inf], utility[cell]),
            "logsum": logsum[panel.period],
        }
        return pd.DataFrame(columns, panel.table.rows)

    def compute_log_probs(self, panel: Panel) -> Float[np.ndarray, "K N"]:
        """−∞ for a target that is unavailable, or whose constant is −∞."""
        periods = self._build_periods(panel)
        is_possible = np.asarray(periods.available) & np.isfinite(self.utility[CONSTANT].to_numpy())
        return np.where(is_possible, self._model.compute_log_probs_in_chunks(periods), -np.inf)

    def compute_elasticities(self, panel: Panel, feature: Any) -> pd.DataFrame:
        index, targets = labels.find_index("feature", feature, self.features), self.utility.index
        hint = "compare predictions for the targets that matter"
        require_memory(f"Elasticities of {len(targets):,} targets", 3 * len(targets) ** 2, hint)
        elasticities = _compute_elasticities(self._model, self._build_periods(panel), index)
        return pd.DataFrame(np.asarray(elasticities), targets, targets)

    def read_feature(self, panel: Panel, name: str, rows: Any = True) -> Float[np.ndarray, "K N"]:
        """A value may be missing outside the mask `rows`, and where its coefficient is 0."""
        has_effect = (self.utility[name].to_numpy() != 0)[panel.target]
        return panel.get_feature_grid(name, has_effect & rows)

    @property
    def _model(self) -> LinearUtility:
        """With a separate coefficient for each feature at each target."""
        table, nests = self.utility.to_numpy().T, self.nests
        coefficients = np.where(table == -np.inf, _MIN_CONSTANT, table).ravel()
        mu = self.mu.reindex(nests.labels, fill_value=1.0).to_numpy(float)
        indices = np.arange(table.size).reshape(table.shape)
        return LinearUtility(coefficients, mu, indices, np.arange(nests.count), nests)

    def _build_periods(self, panel: Panel) -> Periods:
        available_rows = panel.read_available_rows(self.columns["available"])
        features = np.empty((panel.shape[0], len(self.features), panel.shape[1]))
        for index, name in enumerate(self.features):
            features[:, index] = self.read_feature(panel, name, available_rows)
        return Periods(jnp.asarray(features), jnp.asarray(panel.get_available_grid(available_rows)))


@cached_jit(passes=64)
def _compute_elasticities(model: LinearUtility, periods: Periods, row: Any) -> Float[Array, "N N"]:
    def compute_log_attacks(log_factor: Float[Array, " N"]) -> Float[Array, " N"]:
        factors = jnp.exp(jnp.zeros(model.slots.shape).at[row].set(log_factor)).ravel()
        scaled = eqx.tree_at(lambda m: m.coefficients, model, model.coefficients * factors)
        return jnp.log(jnp.where(periods.available, jnp.exp(scaled.log_probs(periods)), 0).sum(0))

    zero = jnp.zeros(model.nests.targets)
    return jax.lax.map(lambda t: jax.jvp(compute_log_attacks, [zero], [t])[1], jnp.eye(len(zero)))
