"""The manual as a searchable site. `make docs` builds it from the Markdown in docs/."""
