"""Predicts the tokens and the cost of recorded calls under other settings, without any model.

Start at `what_if` in `report.py`, which reads one session at a time and adds up the predictions.

1. `rerun.py` folds the journal twice: as it was recorded, and with the `Changes` of `changes.py`.
   Before each call, the real `ContextPolicy` works on the second state through `gate.py`.
2. `sizes.py` compares the two requests, and moves the provider's count by their difference.
   `tokenizer.py` learns from the recorded counts what that difference is worth.
3. `cache.py` divides that count into cache reads, cache writes and the rest.
4. `stand_ins.py` has the models that give windows and prices, and `price_fitting.py` works out
   from the ledger a price that is not published.
"""
