"""The stored format of an export, which every later release must open. docs/export.md describes it."""
