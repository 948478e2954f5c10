"""A mutation campaign: small programs made from the idioms, compiled and compared with eager PyTorch."""
