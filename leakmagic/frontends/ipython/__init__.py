"""The way in from IPython: the magics, and what they need of the shell."""
