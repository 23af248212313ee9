"""From sentences and names to tokens and vectors."""
