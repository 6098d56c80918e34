"""The coefficients, nests and γ parameters that the arguments of `fit` specify."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from nljax import checks
from nljax.choice.tree import Tree, build_parent_map
from nljax.tables.fitting.options import FitOptions
from nljax.tables.readers import labels
from nljax.tables.readers.columns import as_list
from nljax.tables.readers.header import normalize_name
from nljax.tables.readers.panel import Panel

CONSTANT = "const"


class UtilityTerms(NamedTuple):
    """The coefficients of a linear utility."""

    names: list[str]
    features: list[str]
    targets: list[str]
    indices: Int[np.ndarray, "terms N"]
    """The index in `names` for each feature, and last the constant, at each target; −1 for none."""

    @classmethod
    def from_options(
        cls, options: FitOptions, targets: Sequence[str], is_attacked: Bool[np.ndarray, " N"]
    ) -> "UtilityTerms":
        features, names, constants = options.features, list(options.shared), options.constants
        if CONSTANT in features:
            raise ValueError(f"No feature may be called {CONSTANT!r}; rename that column.")
        if constants is True:  # The last attacked target is the reference, with a constant of 0.
            constants = np.delete(targets, np.flatnonzero(is_attacked)[-1]).tolist()
        indices = np.full((len(features) + 1, len(targets)), -1)
        indices[: len(names)] = np.arange(len(names))[:, None]
        per_target = {**options.per_target, CONSTANT: constants or []}
        for row, (feature, subset) in enumerate(per_target.items(), len(names)):
            columns = range(len(targets))
            if subset is not True:
                columns = labels.find_indices("target", as_list(subset), targets)
            for column in dict.fromkeys(columns):
                indices[row, column] = len(names)
                names.append(f"{feature}:{targets[column]}")
        return cls(names, features, list(targets), indices)

    def tabulate_utility(self, coefficients: Float[np.ndarray, " coefficients"]) -> pd.DataFrame:
        """Each target's coefficient on each feature, and last its constant."""
        values = np.append(coefficients, 0)[self.indices]
        return pd.DataFrame(values.T, self.targets, [*self.features, CONSTANT])


def build_nest_tree(panel: Panel, nests: Any) -> Tree:
    """`nests` is a column or a mapping. A target in no nest gets a singleton nest of its name."""
    targets, target_nests, parents = panel.targets, {}, {}
    if isinstance(nests, Mapping):
        target_nests, parents = _parse_nest_mapping(nests, targets)
    elif nests in panel.table.labels:
        target_nests = read_target_nests(panel.target, panel.table.labels[nests], targets)
    nest_names = {*target_nests.values(), *parents, *parents.values()}
    singletons = [f"{name} (alone)" if name in nest_names else name for name in targets]
    return Tree.from_parents([target_nests.get(*pair) for pair in enumerate(singletons)], parents)


def read_target_nests(
    target: Int[np.ndarray, " rows"], column: pd.Categorical, targets: Sequence[str]
) -> dict[int, str]:
    """Map a target's index to its nest, if one of its rows names a nest in `column`."""
    column = labels.drop_missing(column)
    names = labels.sort_distinct(column.categories)
    nest = labels.encode_labels(column, "nest", names)
    pairs = np.sort(pd.unique((target.astype(int) * len(names) + nest)[nest >= 0])).tolist()
    members = ((names[pair % len(names)], pair // len(names)) for pair in pairs)
    return build_parent_map(members, lambda index: f"Target {targets[index]!r}")


def _parse_nest_mapping(
    mapping: Mapping[Any, Any], targets: Sequence[str]
) -> tuple[dict[int, str], dict[str, str]]:
    """The parent of each target and inner nest. A member that could be either is the target."""
    target_names = set(map(normalize_name, targets))
    nests = {normalize_name(name): labels.format_label(name) for name in mapping}
    inner_nests, leaf_parents, leaves = [], [], []
    for parent, members in mapping.items():
        for member in map(labels.format_label, as_list(members)):
            if (key := normalize_name(member)) in nests and key not in target_names:
                inner_nests.append((labels.format_label(parent), nests[key]))
            else:
                leaf_parents.append(labels.format_label(parent))
                leaves.append(member)
    pairs = zip(leaf_parents, labels.find_indices("target", leaves, targets), strict=True)
    target_nests = build_parent_map(pairs, lambda index: f"Target {targets[index]!r}")
    return target_nests, build_parent_map(inner_nests, lambda name: f"Nest {name!r}")


class GammaGroups(NamedTuple):
    """Nests that share a γ form a group."""

    names: list[str]
    nest_group: Int[np.ndarray, " G"]
    fixed_gamma: Float[np.ndarray, " groups"]
    """NaN where γ is estimated."""

    @classmethod
    def from_option(cls, gamma: Any, nests: Tree, fitted_nests: Tree) -> "GammaGroups":
        """A nest with fewer than two members in the subtree `fitted_nests` has γ = 1."""
        nest_names = [str(name) for name in nests.labels]
        if not isinstance(gamma, Mapping):
            gamma = {} if gamma is None else dict.fromkeys(nest_names, gamma)
        nest_indices = labels.find_indices("nest", gamma, nest_names)
        rules = dict(zip(nest_indices, gamma.values(), strict=True))
        is_singleton = dict(zip(fitted_nests.labels, fitted_nests.lone, strict=True))
        names, nest_group, fixed_gamma, named_groups = [], [], [], {}
        for nest, name in enumerate(nest_names):
            rule = 1.0 if is_singleton.get(name, True) else rules.get(nest, name)
            group = len(names)
            if not isinstance(rule, str):
                names.append(name)
                value = checks.check_positive("gamma", checks.check_scalar("gamma", rule))
                fixed_gamma.append(float(value))
            elif (group := named_groups.setdefault(rule, group)) == len(names):
                names.append(rule)
                fixed_gamma.append(np.nan)
            nest_group.append(group)
        return cls(names, np.array(nest_group), np.array(fixed_gamma))
