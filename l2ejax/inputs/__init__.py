"""The checks that turn what a user holds into rows."""
