"""Speculation: cheap guesses at the next tokens, which one pass of the model verifies together."""
