"""The session index, which `index.py` writes and `listing.py` reads."""
