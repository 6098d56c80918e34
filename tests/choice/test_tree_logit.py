import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from scipy.special import logsumexp
from typer.testing import CliRunner

import nljax as nl
from nljax._backend.analysis import analyze_value
from nljax.cli import app
from nljax.estimators.linear import build_mu_constraints

NESTS = {"inner": [0, 3], "outer": ["inner", 1]}
MODEL = nl.TreeLogit([-2, -3, -1, -2.5], [0.3, 0.5, -0.2, 0], {"inner": 3, "outer": 1.5}, NESTS)
COVERAGE = np.random.default_rng(0).uniform(size=(8, 4))


def evaluate_node(members, node_gamma, gamma, nests, utility):
    """A node's value, and the log-probability of each target under it."""
    children = [
        evaluate_node(nests[member], gamma[member], gamma, nests, utility)
        if isinstance(member, str)
        else (utility[member], {member: 0})
        for member in members
    ]
    inclusive = logsumexp([node_gamma * value for value, _ in children])
    log_probs = {
        target: log_prob + node_gamma * value - inclusive
        for value, conditional in children
        for target, log_prob in conditional.items()
    }
    return inclusive / node_gamma, log_probs


@pytest.mark.parametrize("seed", range(4))
def test_log_probs_of_random_trees_match_a_recursive_reference(seed):
    rng, names = np.random.default_rng(seed), list("abcde")
    targets = rng.permutation(12)
    nests = {name: [int(t)] for name, t in zip(names, targets, strict=False)}
    nests["top"] = []
    for index, member in enumerate([*names, *map(int, targets[5:])]):
        nests[rng.choice([*names[index + 1 if index < 5 else 0 :], "top"])].append(member)
    root_members, gamma = nests.pop("top"), {name: rng.uniform(0.5, 9) for name in names}
    model = nl.TreeLogit(np.ones(12), c := rng.normal(size=12), gamma, nests)
    _, expected = evaluate_node(root_members, 1, gamma, nests, c + 0.5)
    assert_allclose(model.log_probs(np.full(12, 0.5)), [expected[t] for t in range(12)], atol=1e-12)


def test_mle_and_table_fit_recover_parameters_and_keep_gamma_ordered():
    start = nl.TreeLogit(np.zeros(4), np.zeros(4), 1, NESTS)
    misordered = nl.TreeLogit(MODEL.w, MODEL.c, {"inner": 1.2, "outer": 3}, NESTS)
    counts = 1e4 * np.stack([model.probs(COVERAGE) for model in (MODEL, misordered)])
    fit = nl.mle(counts, COVERAGE, start, starts=1)
    assert fit.ok.all()
    assert_allclose(ravel_pytree(fit.model[0])[0], ravel_pytree(MODEL)[0], atol=1e-6)
    assert_allclose(*fit.model.gamma[1, :2], 1e-14)
    assert "gamma[inner]" in fit.summary()

    period, target = np.indices(COVERAGE.shape).reshape(2, -1)
    columns = {"coverage": COVERAGE.ravel(), "attacks": counts[0].ravel()}
    table_fit = nl.fit(pd.DataFrame({"period": period, "target": target, **columns}), nests=NESTS)
    assert_allclose(table_fit.model.probs(COVERAGE), MODEL.probs(COVERAGE), 1e-6)
    assert_allclose(table_fit.gamma.stderr[:2], fit[0].stderr.gamma[:2], 1e-4)

    payoffs = pd.DataFrame(
        {"target": range(4), "reward": [4, 2, 5, 3], "penalty": [-6, -3, -7, -2]}
    )
    advice = table_fit.defend(payoffs, 1.5)
    candidates = 1.5 * np.random.default_rng(0).dirichlet(np.ones(4), 20_000)
    candidates, (_, reward, penalty) = candidates.clip(0, 1), payoffs.to_numpy().T
    best = (MODEL.probs(candidates) * (penalty + (reward - penalty) * candidates)).sum(1).max()
    assert best <= advice.value["mean"]["plan"] < best + 0.1


def test_gamma_ordering_jacobian_takes_quadratic_memory():
    tree = nl.TreeLogit(np.zeros(100), np.zeros(100), 2, {"a": [0, 1], "b": ["a", 2]}).nests
    box, order = build_mu_constraints(
        tree, np.arange(tree.count), np.full(tree.count, np.nan), (1.0, 100.0)
    )
    program = jax.make_jaxpr(jax.jacfwd(lambda t: order.compute_mu(t, box)))(
        np.full(tree.count, 0.5)
    )
    assert analyze_value(program).max_size < 4 * tree.count**2


def test_study_accepts_a_tree_logit_as_the_true_attacker(tmp_path):
    (tmp_path / "tree.toml").write_text(f"""
        coverage = {COVERAGE[:3].tolist()}
        samples = [1e6, 1e8]
        runs = 20
        nests = [0, 1, 2, 0]
        estimators = ["logit"]
        [attacker]
        w = {MODEL.w.tolist()}
        c = {MODEL.c.tolist()}
        gamma = {{ inner = 3, outer = 1.5 }}
        nests = {{ inner = [0, 3], outer = ["inner", 1] }}""")
    result = CliRunner().invoke(app, ["study", f"{tmp_path}/tree.toml", "--out", str(tmp_path)])
    assert result.exit_code == 0, result.output
    assert xr.load_dataset(tmp_path / "convergence.nc").divergence.min() > 1e-4


@pytest.mark.parametrize(
    ("nests", "message"),
    [
        ({"a": [0, "b"], "b": [1, "a"]}, "cycle"),
        ({"a": [0, 1], "b": [1, 2]}, "1 is in two nests"),
        ({"a": [0, 4]}, "from 0 to 3"),
        ({"a": [0, "z"]}, "no nest 'z'"),
    ],
)
def test_invalid_nests_are_rejected(nests, message):
    with pytest.raises(ValueError, match=message):
        nl.TreeLogit(np.zeros(4), np.zeros(4), 2, nests)
