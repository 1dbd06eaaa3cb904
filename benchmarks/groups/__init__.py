"""Absorbed and random effects."""
