"""The search for a regression with absorbed or random effects."""
