"""What a run is: a cell, a function, or an iteration of a loop."""
