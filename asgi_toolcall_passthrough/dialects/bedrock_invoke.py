"""Claude behind Bedrock's InvokeModel: a Messages body, and Messages events inside AWS's frames."""

import re
from binascii import a2b_base64
from collections.abc import Sequence

from ..wire.aws_events import AwsChunks
from ..wire.values import decoder
from .assembler import Assembler
from .base import Request
from .bedrock import Bedrock
from .heads import fail_on_error
from .messages import Messages, MessagesAssembler, MessagesRequest

_WRAPPED_EVENTS = re.compile(rb'"bytes": ?"([A-Za-z0-9+/=]*+)"').findall


class _Request(MessagesRequest, kw_only=True):
    @property
    def is_for_a_model(self) -> bool:
        """Other makers' models and embeddings share the path."""
        return bool(self.anthropic_version)


class _InvokeAssembler(MessagesAssembler):
    def is_urgent(self, run: bytes) -> object:
        events = _WRAPPED_EVENTS(run)
        # What else a frame may be: a failure, or an event that is spelled in another way.
        is_all = len(events) == run.count(b":message-type") > 0
        return not is_all or super().is_urgent(b"".join(map(a2b_base64, events)))

    def add(self, payloads: Sequence[bytes]) -> None:
        fail_on_error(payloads)
        super().add(payloads)


class BedrockInvoke(Bedrock, Messages):
    name = "bedrock-invoke"
    route = re.compile(r"/model/.{1,2048}/invoke(?:-with-response-stream)?/?$")
    request_shape = decoder(_Request)
    aws_framing = AwsChunks

    def assembler(self, request: Request) -> Assembler:
        return _InvokeAssembler()
