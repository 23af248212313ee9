"""Referring expressions with MAttNet."""
