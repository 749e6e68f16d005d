"""What Bedrock's two APIs share."""

from typing import ClassVar

from ..wire.aws_events import AwsEvents, is_aws_stream
from ..wire.framing import Framing
from ..wire.values import Object
from .base import Dialect


class Bedrock(Dialect):
    aws_framing: ClassVar[type[AwsEvents]] = AwsEvents

    def model_route(self, path: str) -> str:
        return super().model_route(path).removesuffix("-with-response-stream").removesuffix("-stream")

    def framing(self, opening: bytes, limit: int) -> Framing | None:
        return self.aws_framing(limit) if is_aws_stream(opening) else super().framing(opening, limit)

    def error(self, status: int, message: str) -> Object:
        return {"message": message}
