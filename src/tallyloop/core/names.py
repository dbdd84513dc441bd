"""The names that providers and HTTP accept, which both models and tools must keep to."""

import re

# Every provider accepts a tool's name that matches this.
PORTABLE_TOOL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
