"""From a formula and a frame to y and X."""
