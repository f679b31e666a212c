"""Paths, diagrams, advice and findings, from the numbers and names of a snapshot."""
