"""Turns any error into an HTTP response, in the form of the protocol that the client speaks."""

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Scope

from nanoserve.asynchronous.driver import JobEndedError
from nanoserve.server.errors import ApiError
from nanoserve.server.json_text import to_json
from nanoserve.server.messages_reply import error_body
from nanoserve.server.request_log import Outcome
from nanoserve.support.checks import brief

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


async def refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):  # before its request was accepted
        return Response(status_code=499)
    headers = getattr(error, "headers", None)
    if isinstance(error, HTTPException):  # from the router
        route = f"{request.method} {brief(request.scope['path'])}"
        refusal = ApiError(error.status_code, f"{error.detail}: {route}")
    elif isinstance(error, ApiError | JobEndedError):
        refusal = ApiError.of(error)
        headers = _HEADERS.get(refusal.status)
    else:
        refusal = ApiError(500, "the server has a fault; see its log")
    Outcome.of(request.scope).note_error(refusal)
    body = error_text(request.scope, refusal)
    return Response(body, refusal.status, headers, media_type="application/json")


def error_text(scope: Scope, error: ApiError) -> str:
    is_anthropic = scope["path"].startswith("/v1/messages")
    return to_json(error_body(error) if is_anthropic else error.body)
