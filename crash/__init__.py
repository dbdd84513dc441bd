"""The crash campaign. docs/concepts/evidence.md describes it."""
