"""Claude behind Bedrock's InvokeModel: a Messages body, and Messages events inside AWS's frames."""

import re
from collections.abc import Sequence

from ..wire.aws_events import AwsChunks, is_aws_stream
from ..wire.framing import Framing
from ..wire.values import Object, decoder
from .assembler import Assembler
from .base import Request
from .heads import fail_on_error
from .messages import Messages, MessagesAssembler, MessagesRequest


class _Request(MessagesRequest, kw_only=True):
    @property
    def is_for_a_model(self) -> bool:
        """Other makers' models and embeddings share the path."""
        return bool(self.anthropic_version)


class _InvokeAssembler(MessagesAssembler):
    def add(self, payloads: Sequence[bytes]) -> None:
        fail_on_error(payloads)
        super().add(payloads)


class BedrockInvoke(Messages):
    name = "bedrock-invoke"
    route = re.compile(r"/model/.{1,2048}/invoke(?:-with-response-stream)?/?$")
    request_shape = decoder(_Request)

    def framing(self, opening: bytes, limit: int) -> Framing | None:
        return AwsChunks(limit) if is_aws_stream(opening) else super().framing(opening, limit)

    def assembler(self, request: Request) -> Assembler:
        return _InvokeAssembler()

    def error(self, status: int, message: str) -> Object:
        return {"message": message}
