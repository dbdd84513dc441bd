"""The agent under test, with its tools, its hooks and its provider."""
