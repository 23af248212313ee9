"""The relationship protocols and their baselines."""
