"""The routes. None of them takes a path or a URL, and the page's own files are read once, at the start."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Template
from starlette.datastructures import FormData, UploadFile
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route, Router
from starlette.types import ASGIApp

from newaconf.diarisation import MAX_SPEAKERS
from newaconf.serving.guard import FORM_BYTES, MEGABYTE, Refusal, as_refusal, too_large
from newaconf.serving.openai_api import Wanted
from newaconf.serving.page_data import page_messages
from newaconf.serving.worker import Job, Result, Worker

_POLL_SECONDS = 0.25
_PAGE_FILES = {"page.css": "text/css", "page.js": "text/javascript", "icon.svg": "image/svg+xml"}
_SPEAKER_CHOICES = ["auto", *map(str, range(2, MAX_SPEAKERS + 1))]


@dataclass(frozen=True)
class Site:
    """One model's page and API."""

    worker: Worker
    language: str
    has_word_times: bool
    has_speakers: bool
    max_megabytes: float

    def app(self) -> ASGIApp:
        folder = files(__package__) / "page"
        page = Template((folder / "index.html").read_text("utf-8"), autoescape=True)
        model = {"id": "newaconf", "object": "model", "created": int(time.time()), "owned_by": "newaconf"}
        fixed = {
            "/": Response(page.render(site=self, max_speakers=MAX_SPEAKERS), media_type="text/html"),
            "/v1/models": JSONResponse({"object": "list", "data": [model]}),
            "/v1/models/{name:path}": JSONResponse(model),
        }
        for name, media_type in _PAGE_FILES.items():
            fixed[f"/{name}"] = Response((folder / name).read_bytes(), media_type=media_type)
        routes = [Route(path, response, methods=["GET"]) for path, response in fixed.items()]
        routes.append(Route("/transcribe", self._for_page, methods=["POST"]))
        routes.append(Route("/v1/audio/transcriptions", self._for_api, methods=["POST"]))
        return Router(routes, redirect_slashes=False)

    async def _for_api(self, request: Request) -> Response:
        form = await _read_form(request)
        wanted = Wanted.from_form(form, has_word_times=self.has_word_times)
        job = self._start(request, form, None, partial(wanted.response, language=self.language))
        async for _ in _while_running(job):
            if await request.is_disconnected():
                raise ClientDisconnect
        return job.answer.result()

    async def _for_page(self, request: Request) -> Response:
        """The answer is JSON Lines: the progress as it is made, and then `page_messages` or an error."""
        form = await _read_form(request)
        speakers = str(form.get("speakers", "1"))
        if speakers not in ("1", *(_SPEAKER_CHOICES if self.has_speakers else ())):
            raise Refusal(400, "This server does not offer that number of speakers.", "speakers")
        job = self._start(request, form, None if speakers == "1" else speakers, page_messages)
        lines = (json.dumps(message) + "\n" async for message in self._messages(job))
        return StreamingResponse(lines, media_type="application/jsonl", headers={"X-Accel-Buffering": "no"})

    async def _messages(self, job: Job) -> AsyncIterator[dict[str, Any]]:
        async for _ in _while_running(job):
            yield {"progress": {"stage": job.stage, "share": job.share, "ahead": self.worker.ahead_of(job)}}
        if error := job.answer.exception():
            yield {"error": {"message": as_refusal(error).detail}}
        else:
            for message in job.answer.result():
                yield message

    def _start(
        self, request: Request, form: FormData, speakers: str | None, render: Callable[[Result], Any]
    ) -> Job:
        upload = form.get("file")
        if not isinstance(upload, UploadFile):
            raise Refusal(400, "Send the recording itself, as the field 'file' of a multipart form.", "file")
        # The page also sends the name by itself, since a browser alters the quotes in a file's name.
        name = Path(str(form.get("name") or upload.filename or "")).name or "recording"
        if not upload.size:
            raise Refusal(400, f"{name}: the file is empty", "file")
        if upload.size > self.max_megabytes * MEGABYTE:
            raise too_large(self.max_megabytes)
        return request.state.cleanup.enter_context(
            self.worker.queued(Job(upload.file, name, speakers, render))
        )


async def _read_form(request: Request) -> FormData:
    """Until its turn comes, an upload lies in a temporary file that has no name."""
    form = request.form(max_files=1, max_fields=100, max_part_size=FORM_BYTES)
    return await request.state.cleanup.enter_async_context(form)


async def _while_running(job: Job) -> AsyncIterator[None]:
    """Yield a few times a second, and end as soon as the job has."""
    loop, ended = asyncio.get_running_loop(), asyncio.Event()

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # After a second Ctrl-C, the loop closes before the job ends.
            loop.call_soon_threadsafe(ended.set)

    job.answer.add_done_callback(wake)
    while not job.answer.done():
        yield
        with suppress(TimeoutError):
            await asyncio.wait_for(ended.wait(), _POLL_SECONDS)
