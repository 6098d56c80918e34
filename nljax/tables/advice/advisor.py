"""Assemble the attackers, the game and the advice from a fit's estimates."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
import pandas as pd

from nljax.tables.advice import assumptions
from nljax.tables.advice.game import Game, build_attacker
from nljax.tables.advice.new_targets import TargetSpreads, append_targets
from nljax.tables.advice.summary import Advice, Context, build_advice
from nljax.tables.fitting.draws import SAMPLE_SIZE, Draws
from nljax.tables.fitting.prediction import Predictor
from nljax.tables.fitting.specification import CONSTANT
from nljax.tables.readers.columns import find_coverage_feature, is_coverage
from nljax.tables.readers.panel import Panel
from nljax.tables.readers.payoffs import PayoffTable


class Advisor(NamedTuple):
    """The fields of a `TableFit` that advice depends on."""

    predictor: Predictor
    gamma: pd.Series
    options: Mapping[str, Any]
    feature_means: pd.DataFrame | None
    attacks_per_period: float
    horizon: int | None
    draws: Draws | None
    mean_slope: assumptions.Slope | None
    prevention: assumptions.Prevention | None
    target_spreads: TargetSpreads | None

    @property
    def covariates(self) -> list[str]:
        """The features other than coverage."""
        return [name for name in self.predictor.features if not is_coverage(name)]

    def read_covariates(self, panel: Panel, rows: Any = True) -> dict[str, np.ndarray]:
        return {name: self.predictor.read_feature(panel, name, rows)[0] for name in self.covariates}

    def build_attackers(self, covariates: Any, draws: Draws | None = None) -> Any:
        """A batch of `draws`, or the point estimate, with the covariates' terms added to c."""
        predictor = self.predictor
        utility, gamma, *_ = draws or (predictor.utility.to_numpy().T, self.gamma.to_numpy())
        columns = {k: v.astype(float) for k, v in zip(predictor.utility, utility, strict=True)}
        terms = (columns[name] * np.asarray(covariates[name]) for name in self.covariates)
        w, c = columns[find_coverage_feature(predictor.features)], sum(terms, columns[CONSTANT])
        return build_attacker(w, c, gamma.astype(float), predictor.nests)

    def make_advice(
        self, payoffs: PayoffTable, budget: Any, deterrence: bool, proposed: Any = None
    ) -> Advice:
        attackers = self._build_game_attackers(payoffs)
        if deterrence:
            self._require_deterrence(attackers)
        context, rho = self._build_context(payoffs, deterrence), None
        if self.draws and self.draws.prevention is not None:
            rho = self.draws.prevention[:, 0].astype(float)
        game = Game.from_attackers(attackers, rho, payoffs, context.current_coverage, deterrence)
        return build_advice(game, budget, payoffs, context, proposed)

    def _build_game_attackers(self, payoffs: PayoffTable) -> Any:
        draws, panel, rows = self.draws, payoffs.panel, payoffs.available_rows
        if not (draws and self.target_spreads and payoffs.new_nests):
            return self.build_attackers(self.read_covariates(panel, rows), draws)
        attackers = self.build_attackers(dict.fromkeys(self.covariates, 0), draws)
        attackers = append_targets(attackers, draws, self.target_spreads, payoffs.new_nests)
        for name in self.covariates:  # In a pooled fit, all targets share its coefficient.
            coefficient = draws.utility[self.predictor.features.index(name)]
            c = attackers.c + coefficient * panel.get_feature_grid(name, rows)[0]
            attackers = eqx.tree_at(lambda model: model.c, attackers, c)
        return attackers

    def _build_context(self, payoffs: PayoffTable, deterrence: bool) -> Context:
        current_coverage = None
        if self.feature_means is not None:
            means = self.feature_means[find_coverage_feature(self.predictor.features)]
            current_coverage = np.pad(means.to_numpy(), (0, len(payoffs.new_nests)))
        sentences = assumptions.describe_assumptions(self.options, self.horizon, self.prevention)
        if deterrence and self.draws:
            sentences.append(assumptions.DETERRENCE_ASSUMPTION)
        return Context(current_coverage, self.attacks_per_period, sentences)

    def _require_deterrence(self, attackers: Any) -> None:
        """The test describes the log, so it includes closed targets and excludes new ones."""
        slopes = np.atleast_1d(attackers.w[..., : len(self.predictor.utility)].mean(-1))
        fraction = (slopes[:SAMPLE_SIZE] < 0).mean()
        mean_slope = self.prevention and self.mean_slope
        assumptions.require_deterrence(fraction, mean_slope, self.options.get("detection"))
