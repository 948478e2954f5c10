"""The driver from a checkpoint or a module to cache entries."""
