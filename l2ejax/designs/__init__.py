"""From θ to the few values that each row depends on, and from their derivatives back to θ."""
