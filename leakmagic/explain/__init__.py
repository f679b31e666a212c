"""Turns growth into findings: what is retained, by which line, and what to do."""
