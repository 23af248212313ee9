"""MAttNet and Shuffle-Then-Assemble as plain modules with their losses: tensors in, tensors out."""
