"""Bytes in, bytes out: SSE frames, JSON views and splices. No I/O, and no knowledge of any API."""
