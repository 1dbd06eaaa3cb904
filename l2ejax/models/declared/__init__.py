"""Models from a user's own function, or from numpyro."""
