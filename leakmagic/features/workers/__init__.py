"""Growth in child processes."""
