"""For each kind of criterion, the way from rows to an estimate and to its `Fit`."""
