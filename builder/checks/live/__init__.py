"""The checks that run containers."""
