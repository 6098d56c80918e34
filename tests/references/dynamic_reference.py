"""Plain NumPy/HiGHS oracle for layered dynamic Stackelberg games.

A policy is a list of (S_h, n) arrays of mixed strategies. The follower is myopic
and breaks ties towards the leader's reward plus continuation value.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import linprog

TIE = 1e-9
HIGHS = {"primal_feasibility_tolerance": 1e-10}


class Game(NamedTuple):
    r: list  # r[h]: (S_h, n, m), H entries
    P: list  # P[h]: (S_h, n, m, S_{h+1}), H - 1 entries
    features: np.ndarray  # (n, m, p)
    theta: np.ndarray  # (p,), unit length


def sample_game(rng, layers=(1, 2, 4, 8, 16), n=4, m=4, p=4):
    r = [rng.random((s, n, m)) for s in layers]
    P = [rng.dirichlet(np.ones(t), (s, n, m)) for s, t in zip(layers, layers[1:])]
    features, theta = rng.random((n, m, p)), rng.normal(size=p)
    return Game(r, P, features, theta / np.linalg.norm(theta))


def compute_q_values(game, h, v_next):
    return game.r[h] + game.P[h] @ v_next if h < len(game.P) else game.r[h]


def induce_reply(q, u, b, eps):
    """Maximise q @ x over strategies that make b best by eps; None if there are none."""
    rivals = np.delete(u, b, axis=1).T - u[:, b]
    res = linprog(
        -q,
        A_ub=rivals,
        b_ub=np.full(len(rivals), -eps),
        A_eq=np.ones((1, len(q))),
        b_eq=[1.0],
        method="highs",
        options=HIGHS,
    )
    if res.status == 2:
        return None
    if res.status != 0:
        raise RuntimeError(res.message)
    x = res.x.clip(0.0)
    return x / x.sum()


def plan_policy(game, thetas, eps):
    """Backward induction in which each state picks its favourite candidate.

    Returns first-layer values and, per layer, the strategies, predicted replies and
    chosen candidate indices; None if no candidate allows the margin eps.
    """
    us = [game.features @ theta for theta in thetas]
    pairs = [(k, b) for k in range(len(us)) for b in range(us[0].shape[1])]
    v, policy, replies, chosen = None, [], [], []
    for h in reversed(range(len(game.r))):
        best = []
        for q in compute_q_values(game, h, v):
            xs = [(induce_reply(q[:, b], us[k], b, eps), b, k) for k, b in pairs]
            options = [(x @ q[:, b], x, b, k) for x, b, k in xs if x is not None]
            if not options:
                return None
            pairs = [(k, b) for _, _, b, k in options]  # feasibility ignores the state
            best.append(max(options, key=lambda option: option[0]))
        v, x, b, k = map(np.array, zip(*best))
        policy, replies, chosen = [x] + policy, [b] + replies, [k] + chosen
    return v, policy, replies, chosen


def solve_game(game):
    """Strong Stackelberg value from state 0 of the first layer, and its policy."""
    v, policy, _, _ = plan_policy(game, [game.theta], 0.0)
    return v[0], policy


def evaluate_policy(game, policy):
    """Exact value against the true follower, and the follower's reply in each state."""
    v, replies = None, []
    for h in reversed(range(len(game.r))):
        leader = np.einsum("sa,sab->sb", policy[h], compute_q_values(game, h, v))
        follower = policy[h] @ (game.features @ game.theta)
        leader[follower < follower.max(axis=1, keepdims=True) - TIE] = -np.inf
        v, replies = leader.max(axis=1), [leader.argmax(axis=1)] + replies
    return v[0], replies


def build_halfspaces(features, x, b):
    """Unit rows c with c @ theta >= 0, implied by seeing reply b to strategy x."""
    mean = np.einsum("a,abp->bp", x, features)
    rows = mean[b] - mean
    norms = np.linalg.norm(rows, axis=1)
    return rows[norms > 1e-12] / norms[norms > 1e-12, None]


def sample_version_space(rng, cuts, count, thin=30):
    """Roughly uniform unit vectors with cuts @ theta >= 0 (hit-and-run in the ball)."""
    p = cuts.shape[1]
    z = np.zeros(p)
    if len(cuts):  # start from the point with the largest worst-case slack
        res = linprog(
            np.r_[z, -1.0],
            A_ub=np.c_[-cuts, np.ones(len(cuts))],
            b_ub=np.zeros(len(cuts)),
            bounds=(-1, 1),
            method="highs",
            options=HIGHS,
        )
        if res.status != 0 or (cuts @ res.x[:p]).min() <= 0:
            raise RuntimeError("the version space has no interior")
        z = 0.7 * res.x[:p] / np.linalg.norm(res.x[:p])
    # The barrier Hessian stretches directions so that thin cones still mix.
    root = np.linalg.qr(np.r_[cuts / (cuts @ z)[:, None], np.eye(p)], mode="r")
    samples = []
    for step in range(1, count * thin + 1):
        d = np.linalg.solve(root, rng.normal(size=p))
        d /= np.linalg.norm(d)
        half = np.sqrt((z @ d) ** 2 + 1 - z @ z)
        slack, rate = cuts @ z, cuts @ d
        lo = np.max(-slack[rate > 0] / rate[rate > 0], initial=-z @ d - half)
        hi = np.min(-slack[rate < 0] / rate[rate < 0], initial=-z @ d + half)
        z = z + (lo + (hi - lo) * rng.random()) * d
        if step % thin == 0:
            samples.append(z / np.linalg.norm(z))
    return np.array(samples)


def run_learner(rng, game, episodes, eps, candidates=8, refresh=2.0):
    """Optimistic eps-conservative learner; returns per-episode regret and plan count.

    It replans after a wrong prediction, when a candidate in use is ruled out, and once
    the episode count has grown by the factor `refresh` (finite samples can stall).
    game.theta is read only to simulate the follower and to score the policy.
    """
    optimum, _ = solve_game(game)
    cuts = np.empty((0, game.features.shape[2]))
    regret, plans, deadline = np.empty(episodes), 0, 0
    for t in range(episodes):
        if t >= deadline:
            thetas = sample_version_space(rng, cuts, candidates)
            planned = plan_policy(game, thetas, eps) or plan_policy(game, thetas, 0.0)
            _, policy, predicted, chosen = planned
            in_use = thetas[np.unique(np.concatenate(chosen))]
            value, replies = evaluate_policy(game, policy)
            seen, plans, deadline = set(), plans + 1, refresh * (t + 1)
        regret[t] = optimum - value
        s = 0
        for h in range(len(game.r)):
            x, b = policy[h][s], replies[h][s]
            if (h, s) not in seen:
                seen.add((h, s))
                rows = build_halfspaces(game.features, x, b)
                cuts = np.unique(np.r_[cuts, rows], axis=0)
                if b != predicted[h][s] or (rows @ in_use.T < 0).any():
                    deadline = 0
            if h < len(game.P):
                s = rng.choice(game.P[h].shape[-1], p=x @ game.P[h][s, :, b])
    return regret, plans
