"""Exact binomial and multinomial draws."""
