"""A deterministic simulation of tallyloop under faults. docs/concepts/simulation.md describes it.

Start reading at `case.py`, which runs one seed from its plan to its verdicts.
"""
