"""Batches, training, evaluation, reports and the command line."""
