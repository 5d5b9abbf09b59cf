"""Keeps web pages from using the server, unless its owner has named them.

A browser lets any page send a POST to any address, and CORS only hides the reply. So the `Origin`
header, which a page cannot forge, is checked before any work. A page can also point its own domain
name at 127.0.0.1 (DNS rebinding), and then read the replies. The `Host` header gives that away.
"""

import ipaddress
import re
from collections.abc import Sequence

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from nanoserve.server.errors import ApiError
from nanoserve.server.refusals import refuse
from nanoserve.support.checks import brief

_NAME_AND_PORT = re.compile(r"(?:\[(?P<address>[^\]]+)\]|(?P<name>[\w.-]+))(?::\d*)?")


class AccessCheck:
    """It stands before the router, so that no route can be left out."""

    def __init__(self, app: ASGIApp, origins: Sequence[str], hosts: Sequence[str]) -> None:
        """Either may hold "*", for any. A host may be like "*.example.org"."""
        self._app = app
        self._origins = origins
        self._hosts = ["localhost", "*.localhost", *map(_plain_name, hosts)]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        try:
            self._check(request)
        except ApiError as error:
            response = await refuse(request, error)
            await response(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _check(self, request: Request) -> None:
        for host in request.headers.getlist("host"):  # HTTP/1.0 needs none; browsers all send it
            if "*" not in self._hosts and not self._is_own(request, host):
                message = f"the host {brief(host)} is not allowed; name it in --allowed-hosts"
                raise ApiError(403, message, code="host_not_allowed")
        for origin in request.headers.getlist("origin"):
            if not self._allows_origin(request, origin):
                message = f"the origin {brief(origin)} is not allowed; name it in --allowed-origins"
                raise ApiError(403, message, code="origin_not_allowed")

    def _allows_origin(self, request: Request, origin: str) -> bool:
        if "*" in self._origins or origin in self._origins:
            return True
        # A proxy may serve a page and the API under one name. A rebound name looks the same, so
        # this holds only for a name that is known to be the server's.
        host = request.headers.get("host", "")
        return origin in (f"http://{host}", f"https://{host}") and self._is_own(request, host)

    def _is_own(self, request: Request, host: str) -> bool:
        """Ports are not compared, since a tunnel may forward any port to the server's."""
        match = _NAME_AND_PORT.fullmatch(host)
        if match is None:
            return False
        name = _plain_name(match["address"] or match["name"])
        listening_address, _ = request.scope["server"]
        if name == listening_address or name in self._hosts or _is_local_address(name):
            return True
        return any(
            name.endswith(allowed[1:]) for allowed in self._hosts if allowed.startswith("*.")
        )


def _plain_name(name: str) -> str:
    return name.lower().removesuffix(".")


def _is_local_address(name: str) -> bool:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return False
    return address.is_loopback or address.is_unspecified  # 0.0.0.0 leads to this machine too
