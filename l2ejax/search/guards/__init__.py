"""The rare cases: spikes, kinks, limits, exact fits, lost levels, and why a search failed."""
