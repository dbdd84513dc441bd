"""Sends requests and reads responses over HTTP, for every wire protocol.

Start at `transport.py`. It takes a client from `connections.py`, and the proxy and certificates
from `network.py`. `sse.py` splits a response into the frames that `frames.py` defines, and
`secrets.py` keeps keys out of error messages.
"""
