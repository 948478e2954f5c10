"""Structured output: a reply that llguidance keeps within a JSON schema, a regex or a grammar."""
