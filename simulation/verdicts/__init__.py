"""The guarantees, as functions that yield a `Violation` for each breach that the witness shows.

The letter and number of a violation are those of docs/guarantees.md. Four kinds have a word
instead: "Audit" for a finding of `audit`, "Ends" for a run that does not end, "Errors" for an
exception that no fault explains, and "Order" for a sequential tool that ran out of turn.
"""
