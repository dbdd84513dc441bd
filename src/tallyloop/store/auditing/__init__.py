"""`audit`, which is in `audit.py`, and the checks that it makes."""
