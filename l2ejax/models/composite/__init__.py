"""Models that are made of another model."""
