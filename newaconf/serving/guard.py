"""What every request passes through: who may ask, how much they may send, and the form of a refusal."""

import asyncio
import logging
from collections.abc import Collection
from contextlib import AsyncExitStack, suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from newaconf.audio import AudioError
from newaconf.serving.worker import Stopped
from newaconf.utils.errors import first_line

logger = logging.getLogger(__name__)

MEGABYTE = 1_000_000
MAX_UPLOADS = 32  # At once, which bounds the room that they take on the disk.
FORM_BYTES = 1 << 16  # For all of a form but its file.
_SILENCE_SECONDS = 60
_HEADERS = {
    # The browser lets the page load nothing from elsewhere, and lets no other site show it in a frame.
    "Content-Security-Policy": "default-src 'self'; media-src blob:; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class Refusal(HTTPException):
    """A request that is not served. `param` is the field of the form that is at fault, if one is."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(status, message)
        self.param = param


def too_large(max_megabytes: float) -> Refusal:
    message = f"The file is larger than {max_megabytes:g} MB. Cut it into parts, or save it as MP3."
    return Refusal(413, message, "file")


def as_refusal(error: BaseException) -> Refusal:
    """What to tell the client. The cause of a fault stays in the server's log, since it may name paths."""
    match error:
        case Refusal():
            return error
        case HTTPException():
            return Refusal(error.status_code, error.detail)
        case AudioError():
            return Refusal(400, str(error), "file")
        case Stopped() | ClientDisconnect():
            return Refusal(503, "The server was stopped.")
    logger.error("A request failed: %s", first_line(error), exc_info=error)
    return Refusal(500, "The server failed. The terminal in which it runs says why.")


def error_response(error: BaseException) -> JSONResponse:
    """An error as OpenAI's API gives one."""
    refusal = as_refusal(error)
    kind = "server_error" if refusal.status_code >= 500 else "invalid_request_error"
    body = {"message": refusal.detail, "type": kind, "param": refusal.param, "code": None}
    return JSONResponse({"error": body}, refusal.status_code)


class Guard:
    """ASGI middleware. The server answers to its addresses, localhost, `host` and the public `names`.

    A name may have a port, or be a whole URL.
    Each request gets an exit stack, `request.state.cleanup`, which closes once it is answered or abandoned.
    """

    def __init__(self, app: ASGIApp, host: str, names: Collection[str], max_megabytes: float) -> None:
        self._app, self._max_megabytes = app, max_megabytes
        self._sites = {name.lower().rpartition("//")[2].partition("/")[0] for name in names}
        self._names = {"localhost", host.lower(), *map(_without_port, self._sites)}
        self._uploads = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        headers, is_upload = Headers(scope=scope), scope["method"] == "POST"
        self._uploads += is_upload
        try:
            self._check_site(headers.get("host", ""), headers.get("origin"))
            self._check_size(int(headers.get("content-length", 0)))
            if is_upload and self._uploads > MAX_UPLOADS:
                raise Refusal(429, f"The server is busy with {MAX_UPLOADS} recordings. Try again later.")
            async with AsyncExitStack() as cleanup:
                # Seeing an app, Starlette raises its own refusals, such as a 404, and does not answer them.
                scope.update(app=self._app, state={"cleanup": cleanup})
                await self._app(scope, self._bounded(receive), send_with_headers)
        except Exception as error:
            await error_response(error)(scope, receive, send_with_headers)
        finally:
            self._uploads -= is_upload

    def _check_site(self, host: str, origin: str | None) -> None:
        """Any site in a browser can post to this machine, or point its own name at it (DNS rebinding)."""
        name = _without_port(host)
        if name not in self._names and not _is_address(name):
            raise Refusal(403, f"This server does not answer to '{name}'. Start it with --allow-host {name}.")
        own = (f"{scheme}://{each}" for scheme in ("http", "https") for each in (host, *self._sites))
        if origin is not None and origin not in own:  # A proxy may have put another name in `host`.
            raise Refusal(403, "This server does not answer the pages of other sites.")

    def _check_size(self, size: int) -> None:
        if size > self._max_megabytes * MEGABYTE + FORM_BYTES:
            raise too_large(self._max_megabytes)

    def _bounded(self, receive: Receive) -> Receive:
        """A body that is sent in chunks states no length, and one that stalls would keep its place."""
        size, is_whole = 0, False

        async def bounded() -> Message:
            nonlocal size, is_whole
            try:
                async with asyncio.timeout(None if is_whole else _SILENCE_SECONDS):
                    message = await receive()
            except TimeoutError:
                raise Refusal(408, "The upload stalled. Check the connection, and send it again.") from None
            size, is_whole = size + len(message.get("body", b"")), not message.get("more_body")
            self._check_size(size)
            return message

        return bounded


def _without_port(host: str) -> str:
    with suppress(ValueError):
        return urlsplit(f"//{host}").hostname or ""
    return ""


def _is_address(name: str) -> bool:
    with suppress(ValueError):
        return ip_address(name) is not None
    return False
