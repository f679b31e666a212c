"""When to count, take a snapshot, trace and stop. A policy works on plain values, and is told the time."""
