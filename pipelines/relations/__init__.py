"""Relationships with Shuffle-Then-Assemble."""
