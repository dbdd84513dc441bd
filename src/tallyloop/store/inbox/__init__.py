"""Submissions: inputs that anyone may add to a session, even while another process holds it."""
