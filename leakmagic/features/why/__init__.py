"""`%leakwhy`: what holds the memory now, and the statements that free it."""
