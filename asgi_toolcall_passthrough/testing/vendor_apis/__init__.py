"""The vendor's side of each API: read the turns of a request, write a reply, and word a refusal."""

from .base import Object, Spoken, VendorApi
from .bedrock import ConverseApi, InvokeApi
from .chat import ChatApi
from .gemini import CodeAssistApi, GeminiApi
from .interactions import InteractionsApi
from .messages import MessagesApi
from .ollama import OllamaApi
from .responses import ResponsesApi

__all__ = [
    "ChatApi",
    "CodeAssistApi",
    "ConverseApi",
    "GeminiApi",
    "InteractionsApi",
    "InvokeApi",
    "MessagesApi",
    "Object",
    "OllamaApi",
    "ResponsesApi",
    "Spoken",
    "VendorApi",
]
