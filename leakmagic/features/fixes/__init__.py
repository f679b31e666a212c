"""What to do about a finding: what each action would free, and the edit of the cell that takes it."""
