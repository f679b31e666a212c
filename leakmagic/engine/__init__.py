"""One check: when to run, count, snapshot and trace, and when to stop."""
