"""Writes a request's cached tokens into its reply, where transformers leaves them out or says 0."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from fastapi.responses import JSONResponse, StreamingResponse

from .client import Reuse

_DATA = "data: "
_USAGE_KEY = '"usage":'  # never in generated text, whose quotes are escaped


def with_cached_tokens(response: Any, details: str, reuse: Reuse) -> Any:
    """`details` is the field of `usage` that holds `cached_tokens`. Its name differs by endpoint."""
    if isinstance(response, StreamingResponse):
        chunks: Any = response.body_iterator
        response.body_iterator = _edited_stream(chunks, details, reuse)
        return response
    return JSONResponse(_edited(json.loads(response.body), details, reuse))


async def _edited_stream(chunks: AsyncGenerator[str, None], details: str, reuse: Reuse) -> AsyncGenerator[str, None]:
    async with aclosing(chunks):  # closing the stream is what cancels its generation
        async for chunk in chunks:
            if _USAGE_KEY in chunk:  # the last event, which is a chunk by itself
                event = _edited(json.loads(chunk.removeprefix(_DATA)), details, reuse)
                chunk = f"{_DATA}{json.dumps(event)}\n\n"
            yield chunk


def _edited(message: dict[str, Any], details: str, reuse: Reuse) -> dict[str, Any]:
    reply = message.get("response", message)  # an event of the Responses API has the reply inside
    reply["usage"].setdefault(details, {})["cached_tokens"] = reuse.cached_tokens
    return message
