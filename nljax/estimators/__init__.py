"""Estimators: attack counts in, a `Fit` out.

Public functions take batch axes first. Their kernels put targets first and runs last,
(N, K, R), so that SIMD instructions vectorize over independent runs.
"""
