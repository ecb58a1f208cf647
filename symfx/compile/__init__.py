"""`function` and what goes with it: its signature, its checkpoints and `verify_grad`."""
