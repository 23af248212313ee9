"""How a cache's bytes are written, committed and checked."""
