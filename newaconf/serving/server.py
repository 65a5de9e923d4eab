"""Starting and stopping the server."""

import errno
import logging
import signal
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from ipaddress import ip_address
from typing import Any, Self

from newaconf.audio import Clip
from newaconf.decode import Transcript
from newaconf.diarisation import INSTALL_ENCODER, voice_encoder_at_hand
from newaconf.inference import Lm, Recognizer, Words, as_recognizer, lm_path
from newaconf.model import CtcModel, Head, PrecisionSetting
from newaconf.serving.worker import Transcribe, Worker
from newaconf.text import Script, check_script
from newaconf.utils.errors import UserError, require
from newaconf.utils.files import StrPath
from newaconf.utils.progress import console

logger = logging.getLogger(__name__)

_EXTRA_MODULES = ("python_multipart", "starlette", "uvicorn")
_CLOSING_SECONDS = 1  # For the answers that are on their way.
_ENDING_SIGNALS = ("SIGTERM", "SIGHUP", "SIGBREAK")  # A terminal that is closed sends one of the last two.


def serve(model: StrPath | Recognizer, **options: Any) -> None:
    """Serve a page and OpenAI's transcription API, until Ctrl-C. The `options` are those of `Server`."""
    with _until_interrupted(), Server(model, **options) as server:
        console.print(f"Open {server.url} in a browser. Ctrl-C stops the server.", highlight=False)
        while True:
            time.sleep(1)


class Server:
    """A server that runs in the background at `url`, until `close` or the end of a `with` block.

    `host` is the address to listen on, and `port` 0 takes any that is free. `allow_hosts` are the names by
    which others reach it, such as a proxy's. A recording past either limit is refused. The other options are
    those of `newaconf.transcribe`.
    """

    def __init__(
        self,
        model: StrPath | Recognizer,
        *,
        host: str = "127.0.0.1",
        port: int = 8000,
        allow_hosts: str | Sequence[str] = (),
        max_megabytes: float = 1000,
        max_minutes: float = 180,
        head: Head | None = None,
        lm: Lm = None,
        words: Words | None = None,
        script: Script | None = None,
        language: str | None = None,
        device: str | None = None,
        precision: PrecisionSetting = "auto",
    ) -> None:
        require(
            all(map(find_spec, _EXTRA_MODULES)),
            'Serving needs more packages. In newaconf\'s folder, run: pip install ".[serve]"',
        )
        require(max_megabytes > 0 and max_minutes > 0, "--max-megabytes and --max-minutes must be over 0.")
        from newaconf.serving.app import Site
        from newaconf.serving.guard import Guard

        with ExitStack() as stack:
            listener = stack.enter_context(_listen(host, port))  # A port that is taken is refused at once.
            asr = as_recognizer(model, language=language, device=device, precision=precision)
            worker = Worker(_transcriber(asr, head, lm, words, script), max_minutes)
            languages = getattr(asr.model, "language", None), *asr.model.card.languages, language
            site = Site(
                worker,
                language=next(filter(None, languages), "unknown"),
                has_word_times=isinstance(asr.model, CtcModel),
                has_speakers=_has_speakers(),
                max_megabytes=max_megabytes,
            )
            names = [allow_hosts] if isinstance(allow_hosts, str) else allow_hosts
            stack.enter_context(_running(Guard(site.app(), host, names, max_megabytes), listener))
            stack.callback(worker.close)
            self.url = _url(listener)
            self._closing = stack.pop_all()

    def close(self) -> None:
        """Stop the work in hand, delete every upload, and free the port."""
        self._closing.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _transcriber(
    asr: Recognizer, head: Head | None, lm: Lm, words: Words | None, script: Script | None
) -> Transcribe:
    """Files are read here, once, and a wrong option is refused here, and not at the first request."""
    is_greedy = words is None and lm_path(asr.model, lm) is None
    search = None if is_greedy else asr.beam_search(lm, words=words, head=head)
    decoding: dict[str, Any] = {"head": head, "lm": False, "search": search}
    asr.transcribe([], **decoding)
    if script:
        check_script(script)

    def transcribe(recording: Clip, speakers: str | None) -> Transcript:
        transcript = asr.transcribe(recording, speakers=speakers, **decoding)
        return transcript.in_script(script) if script else transcript

    return transcribe


def _has_speakers() -> bool:
    """The server downloads nothing, so it tells speakers apart only if the voice encoder is here already."""
    if voice_encoder_at_hand():
        return True
    logger.warning("The page cannot tell speakers apart. For that, run `%s` and restart.", INSTALL_ENCODER)
    return False


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, OverflowError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise UserError(f"Port {port} is in use. Give another with --port.") from None
        raise UserError(f"Cannot listen on {host}, port {port}: {error}. Check --host and --port.") from None
    if not ip_address(listener.getsockname()[0]).is_loopback:
        logger.warning("Anyone on the network can use this server, and recordings reach it unencrypted.")
    return listener


def _url(listener: socket.socket) -> str:
    address, port = listener.getsockname()[:2]
    address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


@contextmanager
def _running(app: Any, listener: socket.socket) -> Iterator[None]:
    """Run uvicorn in a thread, since in a notebook the main one has an event loop already."""
    import uvicorn

    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="critical",  # The app logs its own faults. uvicorn would add each request that is cut off.
        timeout_graceful_shutdown=_CLOSING_SECONDS,
    )
    config.load()
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()


@contextmanager
def _until_interrupted() -> Iterator[None]:
    """End the block quietly on Ctrl-C, and on any signal that would kill without deleting the uploads."""
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for each in signal.Signals:
                if each.name in _ENDING_SIGNALS and signal.getsignal(each) == signal.SIG_DFL:
                    stack.callback(signal.signal, each, signal.signal(each, signal.default_int_handler))
        yield
