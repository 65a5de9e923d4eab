"""A web page and OpenAI's transcription API for one model. Running them needs the extra `serve`."""

from newaconf.serving.server import Server, serve
