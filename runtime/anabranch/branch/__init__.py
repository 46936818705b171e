"""What user code runs against: the branch, its steps, its children and its judgement."""
