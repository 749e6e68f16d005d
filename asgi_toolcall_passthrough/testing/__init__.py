"""Strict fake vendors and a scripted client, for the demo, the doctor, our tests and yours.

They share no parsing with the middleware, so that they can catch its mistakes.
"""

from .client import CLIENT_APIS, Conversation
from .servers import serve
from .vendor import FIELDS, Check, FakeVendor, Say, Verdict

__all__ = ["CLIENT_APIS", "FIELDS", "Check", "Conversation", "FakeVendor", "Say", "Verdict", "serve"]
