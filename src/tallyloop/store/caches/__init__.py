"""What makes a long session quick to open. All of it can be made again from the journal.

Start at `restoring.py`. It folds from a state that this process remembers (`recent.py`), or else
from a stored one (`snapshots.py`), whose early messages are read on demand (`older_messages.py`).
"""
