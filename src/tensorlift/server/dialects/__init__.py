"""The APIs that the server speaks. Each turns its request into prompts and options, and a reply's parts into events."""
