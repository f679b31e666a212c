"""The shares of a finding's growth that decide which fix is offered. No verdict depends on them."""

FIX_FREES = 0.5
"""An action that frees less of its finding than this is not the fix."""
FIX_LEAVES = 0.09
"""An action that leaves no more than this ends the leak. It is under a tenth, since small sizes are estimates."""
