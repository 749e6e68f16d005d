"""One module for each API that the loop speaks."""

from ...dialects.anthropic import Messages
from ...dialects.chat import Chat
from ...dialects.responses import Responses
from .base import Shape
from .chat import ChatShape
from .messages import MessagesShape
from .responses import ResponsesShape

SHAPES: dict[str, Shape] = {Chat.name: ChatShape(), Messages.name: MessagesShape(), Responses.name: ResponsesShape()}
