"""The operations on a whole store: `copy`, `forget` and `upgrade`."""
