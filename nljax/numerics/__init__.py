"""Projections, implicit differentiation and linear algebra, independent of the choice model."""
