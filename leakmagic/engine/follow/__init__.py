"""Following a job that runs once: its steps are the runs, and nothing is repeated, stopped or collected."""
