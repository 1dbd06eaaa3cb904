"""Penalised fits: the columns, the folds, the walk down the strengths, and the rows to trust."""
