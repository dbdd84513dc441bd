"""The soak test: a web application under gunicorn, with faults. See docs/concepts/evidence.md."""
