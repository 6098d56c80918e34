"""The Fisher information of the paper's model, solved by block elimination in O(N·K² + G·K³).

The parameters are those in which the model is smooth through μ = 1/γ = 0. A target has
γu = a·x + b, and a nest has the value k + μ·I, where I is its logsumexp of γu. Over the K coverages
write, for a step in the parameters,

    β = (da, db),  X = [x, 1],  W = diag(expected attacks)      for each target,
    φ = (dk, dμ),  Z = [1, I],  M = Σ W                         for each nest.

Then s = M⁻¹·Σ WXβ is the change in I. With h the change in the logarithm of the normalising sum,
and e = Zφ − h, the information is the quadratic form

    Σ_targets (Xβ − s)ᵀ·W·(Xβ − s)  +  Σ_nests (e + μs)ᵀ·M·(e + μs).

Its normal equations for a right-hand side g have three levels:

    (1)  XᵀW·(Xβ − ρ) = g_β,  with ρ = C·s − μe     for each target,
    (2)  ZᵀM·(e + μs) = g_φ                         for each nest,
    (3)  Σ_nests M·(e + μs) = 0.

Here C = (1 − μ²) − 11ᵀM/(1ᵀM1). Its second term pins the mean of a nest's b, which its k could
otherwise offset. Eliminating β leaves (2) and (3) in φ and h; eliminating φ leaves K equations.
Vectors and matrices over the coverages are stacked by nest, as (G, K) and (G, K, K).
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax.numpy import matvec, vecdot
from jaxtyping import Array, Bool, Float

from nljax._backend.linalg import SINGULAR, invert_by_sweeps, invert_pivot
from nljax.choice.nests import Nests

_PerTarget = Float[Array, " N"]
_PerNest = Float[Array, " G"]


class SmoothParams(NamedTuple):
    """The smooth parameters a, b, k and μ; also a gradient or a step in them."""

    slope: _PerTarget
    offset: _PerTarget
    constant: _PerNest
    mu: _PerNest

    @classmethod
    def from_vector(cls, vector: Float[Array, " P"], nests: Nests) -> "SmoothParams":
        splits = nests.targets, 2 * nests.targets, 2 * nests.targets + nests.count
        return cls(*jnp.split(vector, splits))

    def to_vector(self) -> Float[Array, " P"]:
        return jnp.concatenate(self)

    def to_w_and_c(self, nests: Nests) -> tuple[_PerTarget, _PerTarget]:
        """w = μ·a and c = μ·b + k."""
        mu = nests.spread(self.mu)
        return mu * self.slope, mu * self.offset + nests.spread(self.constant)


class Lines(NamedTuple):
    """Each target's Xβ, as a slope and a level at its mean coverage, where XᵀWX is diagonal."""

    slope: _PerTarget
    level: _PerTarget


class TargetBlocks(NamedTuple):
    """Level 1: a weighted regression on x for each target."""

    nests: Nests
    weight: Float[Array, "K N"]
    mean_x: _PerTarget
    centered_x: Float[Array, "K N"]
    variance: Lines
    """The diagonal of (XᵀWX)⁻¹."""
    nest_weight: Float[Array, "G K"]
    """The diagonal of M."""
    projection: Float[Array, "G K K"]
    """P = Σ WX·(XᵀWX)⁻¹·XᵀW over the nest's targets."""

    @classmethod
    def from_weights(
        cls, coverage: Float[Array, "K N"], weight: Float[Array, "K N"], nests: Nests
    ) -> "TargetBlocks":
        attacks = weight.sum(0)
        level_variance = invert_pivot(attacks, attacks)
        mean_x = (weight * coverage).sum(0) * level_variance
        centered_x = coverage - mean_x
        # Centering is exact to rounding, so this pivot is valid far below the usual threshold.
        slope_variance = invert_pivot((weight * centered_x**2).sum(0), SINGULAR * attacks)
        hat = level_variance + centered_x * centered_x[:, None] * slope_variance
        projection = jnp.moveaxis(nests.sum(weight * weight[:, None] * hat), -1, 0)
        variance = Lines(slope_variance, level_variance)
        return cls(nests, weight, mean_x, centered_x, variance, nests.sum(weight).T, projection)

    def solve_uncoupled(self, g_slope: _PerTarget, g_offset: _PerTarget) -> Lines:
        """β₀ = (XᵀWX)⁻¹·g_β, which solves (1) if ρ = 0."""
        slope = (g_slope - self.mean_x * g_offset) * self.variance.slope
        return Lines(slope, g_offset * self.variance.level)

    def apply_weights(self, lines: Lines) -> Float[Array, "K N"]:
        """WXβ."""
        return self.weight * (lines.level + lines.slope * self.centered_x)

    def back_substitute(self, uncoupled: Lines, rho: Float[Array, "G K"]) -> tuple[Array, Array]:
        """β = β₀ + (XᵀWX)⁻¹·XᵀWρ, as da and db."""
        weighted_rho = self.weight * self.nests.spread(rho.T)
        slope = uncoupled.slope + (weighted_rho * self.centered_x).sum(0) * self.variance.slope
        level = uncoupled.level + weighted_rho.sum(0) * self.variance.level
        return slope, level - slope * self.mean_x


class NestStep(NamedTuple):
    """The solution of levels 2 and 3."""

    rho: Float[Array, "G K"]
    constant: _PerNest
    mu: _PerNest


class Information(NamedTuple):
    """Level 2. With f = Σ WXβ₀, equation (1) gives Ms = f + Pρ, and so

    T·ρ = Cᵀf − μMe,        T = M − CᵀP,
    M·(e + μs) = q + S·e,   q = μ(f + PT⁻¹Cᵀf),   S = M − μ²PT⁻¹M.

    S is the Schur complement of the targets' blocks. So (2) is a regression on Z with weights S.
    As in level 1, I is centred, and k is replaced by the level at the mean of I.
    """

    targets: TargetBlocks
    mu: _PerNest
    t_inverse: Float[Array, "G K K"]
    schur: Float[Array, "G K K"]
    mean_inclusive: _PerNest
    centered_inclusive: Float[Array, "G K"]
    s_one: Float[Array, "G K"]
    """With `s_inclusive`, the columns of SZ."""
    s_inclusive: Float[Array, "G K"]
    level_variance: _PerNest
    """With `mu_variance`, the diagonal of (ZᵀSZ)⁻¹."""
    mu_variance: _PerNest
    singular: Bool[Array, ""]

    @classmethod
    def from_targets(
        cls, targets: TargetBlocks, inclusive: Float[Array, "G K"], mu: _PerNest
    ) -> "Information":
        m, p, mu_squared = targets.nest_weight, targets.projection, mu[:, None, None] ** 2
        diagonal_m = m[:, None] * jnp.eye(m.shape[1])
        t = diagonal_m - (1 - mu_squared) * p + _build_mean_penalty(m)
        t_inverse, singular = invert_by_sweeps(t, m)
        schur = diagonal_m - mu_squared * (p @ t_inverse) * m[:, None]

        s_one = schur.sum(1)
        level_variance = invert_pivot(s_one.sum(1), m.sum(1))
        mean_inclusive = vecdot(s_one, inclusive) * level_variance
        centered = inclusive - mean_inclusive[:, None]
        s_inclusive = matvec(schur, centered)
        mu_variance = invert_pivot(vecdot(s_inclusive, centered), vecdot(m, 1 + centered**2))
        return cls(
            targets=targets,
            mu=mu,
            t_inverse=t_inverse,
            schur=schur,
            mean_inclusive=mean_inclusive,
            centered_inclusive=centered,
            s_one=s_one,
            s_inclusive=s_inclusive,
            level_variance=level_variance,
            mu_variance=mu_variance,
            singular=singular | (targets.variance.slope == 0).any(),
        )

    def eliminate_nests(self, held: Bool[Array, " G"]) -> "Factors":
        """Level 3, with the `held` μ treated as constants."""
        singular = self.singular | ((self.mu_variance == 0) & ~held).any()
        nests = self._replace(mu_variance=jnp.where(held, 0, self.mu_variance))
        # H = Σ_nests S − SZ·(ZᵀSZ)⁻¹·ZᵀS, with the mean of h pinned as each nest's b is.
        explained = _scale_outer(nests.s_one, nests.level_variance)
        explained += _scale_outer(nests.s_inclusive, nests.mu_variance)
        attacks = self.targets.nest_weight.sum(0)
        h_matrix = (self.schur - explained).sum(0) + _build_mean_penalty(attacks)
        h_variance, h_singular = invert_by_sweeps(h_matrix, attacks)
        return Factors(nests, held, h_variance, singular | h_singular)

    def solve_base_rho(self, f: Float[Array, "G K"]) -> Float[Array, "G K"]:
        """T⁻¹Cᵀf: ρ while e = 0."""
        return matvec(self.t_inverse, _apply_c_transpose(f, self.targets.nest_weight, self.mu))


class Factors(NamedTuple):
    """The information with all three levels eliminated."""

    nests: Information
    held: Bool[Array, " G"]
    h_variance: Float[Array, "K K"]
    """H⁻¹."""
    singular: Bool[Array, ""]

    def solve_system(self, rhs: SmoothParams, held_step: _PerNest) -> SmoothParams:
        """Solve information × step = `rhs`, where the held μ change by `held_step`."""
        targets = self.nests.targets
        uncoupled = targets.solve_uncoupled(rhs.slope, rhs.offset)
        f = targets.nests.sum(targets.apply_weights(uncoupled)).T
        step = self.solve_nests(f, rhs.constant, rhs.mu, held_step)
        return SmoothParams(*targets.back_substitute(uncoupled, step.rho), step.constant, step.mu)

    def solve_nests(
        self, f: Float[Array, "G K"], g_constant: _PerNest, g_mu: _PerNest, held_step: _PerNest
    ) -> NestStep:
        """Levels 2 and 3, whose cost is independent of N."""
        nests, mu = self.nests, self.nests.mu[:, None]
        rho = nests.solve_base_rho(f)
        q = mu * (f + matvec(nests.targets.projection, rho))

        # φ₀ = (ZᵀSZ)⁻¹·(g_φ − Zᵀq) solves (2) if h = 0.
        level = (g_constant - q.sum(1)) * nests.level_variance
        g_mu = g_mu - nests.mean_inclusive * g_constant - vecdot(q, nests.centered_inclusive)
        mu_step = jnp.where(self.held, held_step, g_mu * nests.mu_variance)

        # H·h = Σ_nests q + SZφ₀, and then φ = φ₀ + (ZᵀSZ)⁻¹·ZᵀS·h.
        imbalance = q + nests.s_one * level[:, None] + nests.s_inclusive * mu_step[:, None]
        h = self.h_variance @ imbalance.sum(0)
        level += nests.s_one @ h * nests.level_variance
        mu_step += nests.s_inclusive @ h * nests.mu_variance

        e = level[:, None] + nests.centered_inclusive * mu_step[:, None] - h
        rho -= mu * matvec(nests.t_inverse, nests.targets.nest_weight * e)
        return NestStep(rho, level - nests.mean_inclusive * mu_step, mu_step)

    def compute_mu_variances(self) -> _PerNest:
        """Each μ's entry on the diagonal of the inverse; 0 if it is held."""
        h_loading = self.nests.s_inclusive * self.nests.mu_variance[:, None]
        return self.nests.mu_variance + vecdot(h_loading @ self.h_variance, h_loading)

    def compute_variances(
        self, g_slope: _PerTarget, g_offset: _PerTarget, g_constant: _PerTarget, g_mu: _PerTarget
    ) -> _PerTarget:
        """gᵀ·information⁻¹·g for one g per target, nonzero in its a and b and its nest's k and μ.

        The elimination is a block LDLᵀ factorisation, so each level adds an independent part.
        """
        nests, targets = self.nests, self.nests.targets
        index = targets.nests.of_target
        m, mu, t_inverse = targets.nest_weight[index], nests.mu[index], nests.t_inverse[index]

        # Level 1: gᵀβ = gᵀβ₀ + fᵀρ.
        uncoupled = targets.solve_uncoupled(g_slope, g_offset)
        f = targets.apply_weights(uncoupled).T
        variance = uncoupled.slope * (g_slope - targets.mean_x * g_offset)
        variance += uncoupled.level * g_offset
        variance += vecdot(f, matvec(t_inverse, _apply_c_transpose(f, m, mu)))

        # Level 2: through ρ, the target's part of g acts on e = Zφ − h.
        g_e = -mu[:, None] * m * matvec(t_inverse, f)
        g_level = g_constant + g_e.sum(1)
        g_mu -= nests.mean_inclusive[index] * g_constant
        g_mu += vecdot(nests.centered_inclusive[index], g_e)
        level, mu_step = g_level * nests.level_variance[index], g_mu * nests.mu_variance[index]
        variance += g_level * level + g_mu * mu_step

        # Level 3: h changes both φ and e.
        g_h = nests.s_one[index] * level[:, None] + nests.s_inclusive[index] * mu_step[:, None]
        g_h -= g_e
        return variance + vecdot(g_h @ self.h_variance, g_h)


def _build_mean_penalty(m: Float[Array, "*nests K"]) -> Float[Array, "*nests K K"]:
    """M11ᵀM/(1ᵀM1): a penalty on the weighted mean, which removes the invariance to shifts."""
    return _scale_outer(m, 1 / m.sum(-1))


def _scale_outer(vector: Float[Array, "*n K"], scale: Float[Array, "*n"]) -> Float[Array, "*n K K"]:
    return vector[..., None] * vector[..., None, :] * scale[..., None, None]


def _apply_c_transpose(
    f: Float[Array, "n K"], m: Float[Array, "n K"], mu: Array
) -> Float[Array, "n K"]:
    return (1 - mu[:, None] ** 2) * f - m * (f.sum(1) / m.sum(1))[:, None]
