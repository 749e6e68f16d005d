"""Bytes in, bytes out: frames, JSON views and splices. No I/O, and no knowledge of any API."""
