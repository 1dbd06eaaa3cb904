"""The points that a search descends from."""
