"""Result rows, their tables and comparisons."""
