"""The training loop that both models share, and the folder that a run lives in."""
