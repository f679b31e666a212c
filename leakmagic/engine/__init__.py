"""Runs a check: two drivers ask a policy what to do after each run, and one observer gathers the evidence."""
