"""What model calls have cost: the ledger, and the spending caps that are checked against it."""
