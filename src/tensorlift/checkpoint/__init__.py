"""Where a checkpoint lies, which files define it, and the settings that are read from them."""
