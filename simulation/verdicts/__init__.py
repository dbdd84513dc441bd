"""The guarantees, as functions that yield a `Violation` for each breach that the witness shows.

The letter and number of a violation are those of docs/guarantees.md.
"""
