"""Programs that are ready to run: the cache, the engine and sequences."""
