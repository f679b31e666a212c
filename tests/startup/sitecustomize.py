"""Instruments each Python process that a test starts. conftest.py puts this folder on their PYTHONPATH."""

import os
import sys

sys.path.insert(0, os.path.dirname(os.path.dirname(__file__)))
try:
    import instruments
finally:
    del sys.path[0]

instruments.install()
