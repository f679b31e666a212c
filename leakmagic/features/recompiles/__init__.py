"""Functions that a library compiles again and again."""
