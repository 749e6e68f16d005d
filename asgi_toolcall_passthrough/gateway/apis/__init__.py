"""One module for each API that the loop speaks."""

from ...dialects.chat import Chat
from ...dialects.messages import Messages
from ...dialects.responses import Responses
from .base import LoopApi
from .chat import ChatLoopApi
from .messages import MessagesLoopApi
from .responses import ResponsesLoopApi

LOOP_APIS: dict[str, LoopApi] = {
    Chat.name: ChatLoopApi(),
    Messages.name: MessagesLoopApi(),
    Responses.name: ResponsesLoopApi(),
}
