"""Ways to ask a server that a test has started."""

import json
import time
from http.client import HTTPConnection

import openai

API, PAGE = "/v1/audio/transcriptions", "/transcribe"
FORM = {"Content-Type": "multipart/form-data; boundary=edge"}
PATIENCE = 120  # Seconds, after which a test that would hang fails.


def official(url):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=direct)


def connect(url):
    return HTTPConnection(url.removeprefix("http://"), timeout=PATIENCE)


def form(content, name="a.wav", **fields):
    start = '--edge\r\nContent-Disposition: form-data; name="{}"{}\r\n\r\n'.format
    parts = [f"{start(key, '')}{value}\r\n".encode() for key, value in fields.items()]
    if content is not None:
        parts.append(start("file", f'; filename="{name}"').encode() + content + b"\r\n")
    return b"".join(parts) + b"--edge--\r\n"


def send(url, path, body=None, **headers):
    """The connection, whose answer has not been read."""
    connection = connect(url)
    connection.request("GET" if body is None else "POST", path, body, FORM | headers)
    return connection


def ask(url, path, body=None, **headers):
    """The status and the body."""
    connection = send(url, path, body, **headers)
    response = connection.getresponse()
    answer = response.status, response.read().decode()
    connection.close()
    return answer


def page_messages(url, content, name="a.wav", **fields):
    status, lines = ask(url, PAGE, form(content, name, **fields))
    assert status == 200, lines
    return [json.loads(line) for line in lines.splitlines()]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
