"""Uvicorn, with the deadlines that it lacks: on reading, on writing and on shutting down.

It always uses its h11 parser here. The other one, httptools, drops the body of a request that
offers an upgrade to HTTP/2, as Java's client does.
"""

import asyncio
import logging
import socket
from collections.abc import Callable
from functools import partial
from typing import Any

import h11
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from nanoserve.server.errors import ApiError
from nanoserve.server.limits import Timeouts
from nanoserve.server.refusals import error_text
from nanoserve.server.request_log import Outcome
from nanoserve.support.log import logger

_KEEP_ALIVE = 75  # seconds; longer than clients and proxies keep an idle connection for reuse
_GRACE = 1  # seconds for clients to receive their errors, after the time to shut down is over


class HttpServer(uvicorn.Server):
    def __init__(self, app: Any, timeouts: Timeouts, end_requests: Callable[[], None]) -> None:
        """It calls `end_requests` if requests are still open when the time to shut down is over."""
        connection: Any = partial(_Connection, timeouts.client)
        config = uvicorn.Config(
            app,
            http=connection,
            ws="none",
            lifespan="off",
            log_level=max(logging.WARNING, logger.getEffectiveLevel()),
            access_log=False,
            timeout_keep_alive=_KEEP_ALIVE,
        )
        super().__init__(config)
        self._timeout = timeouts.shutdown
        self._end_requests = end_requests

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        loop = asyncio.get_running_loop()
        loop.call_later(self._timeout, self._end_requests)
        loop.call_later(self._timeout + _GRACE, self._drop_connections)
        await super().shutdown(sockets)

    def _drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        self.force_exit = True  # do not wait for requests that are still being checked


class _Timer:
    def __init__(self, seconds: float, action: Callable[[], None]) -> None:
        self._seconds = seconds
        self._action = action
        self._handle: asyncio.TimerHandle | None = None

    def start(self) -> None:
        """If it is running already, it keeps its deadline."""
        if self._handle is None:
            self._handle = asyncio.get_running_loop().call_later(self._seconds, self._action)

    def stop(self) -> None:
        if self._handle is not None:
            self._handle.cancel()
        self._handle = None


class _Connection(H11Protocol):
    """One client's connection, which ends if the client keeps the server waiting for too long."""

    def __init__(self, timeout: float, **options: Any) -> None:
        super().__init__(**options)
        self._timeout = timeout
        self._reading = _Timer(timeout, self._stop_reading)
        self._writing = _Timer(timeout, lambda: self.transport.abort())

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # so that even one unsent byte starts the timer
        self._reading.start()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._reading.stop()
        self._writing.stop()

    def handle_events(self) -> None:
        super().handle_events()
        is_idle = self.conn.their_state is h11.IDLE
        is_kept_alive = self.timeout_keep_alive_task is not None  # uvicorn's own timer is running
        if self.conn.their_state is h11.SEND_BODY or (is_idle and not is_kept_alive):
            self._reading.start()
        else:
            self._reading.stop()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._writing.start()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._writing.stop()

    def _should_upgrade(self) -> bool:
        return False  # a server may ignore the offer; uvicorn would also log two warnings

    def _stop_reading(self) -> None:
        if self.conn.our_state is h11.SEND_RESPONSE:  # the headers came, and have no answer yet
            message = f"the request did not arrive within {self._timeout:g} seconds"
            scope: Any = self.scope
            Outcome.of(scope).status = 408
            body = error_text(scope, ApiError(408, message))
            head = "HTTP/1.1 408 Request Timeout\r\ncontent-type: application/json\r\n"
            head += f"content-length: {len(body)}\r\nconnection: close\r\n\r\n"
            self.transport.write((head + body).encode())
        self.transport.close()
