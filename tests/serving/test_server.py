"""What the server refuses, what it keeps, and how it stops."""

import base64
import io
import json
import re
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import soundfile

import newaconf
from newaconf.diarisation import encoder
from newaconf.model import save_model
from newaconf.serving import Server, guard
from newaconf.serving import server as starting
from newaconf.utils.errors import UserError
from tests.helpers import RATE, bursts, python_blocks, tiny_model
from tests.serving.clients import API, FORM, PAGE, ask, connect, form, page_messages, send, wait_until


def begin_upload(url, **headers):
    connection = connect(url)
    connection.putrequest("POST", API)
    for name, value in (FORM | headers).items():
        connection.putheader(name.replace("_", "-"), value)
    connection.endheaders()
    return closing(connection)


def test_a_missing_extra_names_the_cure(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    outcome = cli("serve", "no-model")
    assert (outcome.status, 'pip install ".[serve]"' in outcome.err) == (1, True)


def test_mistakes_are_refused_at_the_start(cli, server, tmp_path):
    save_model(tiny_model(), tmp_path / "model")
    for options, message in {
        ("--port", server.url.rpartition(":")[2]): "is in use",
        ("--port", 0, "--head", "rnnt"): "no 'rnnt' head",
        ("--port", 0, "--lm", tmp_path / "none.arpa"): "none.arpa",
        ("--port", 0, "--max-minutes", 0): "over 0",
    }.items():
        outcome = cli("serve", tmp_path / "model", *options)
        assert (outcome.status, message in outcome.err) == (1, True), outcome.err


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_the_command_listens_on_loopback_and_a_signal_leaves_no_upload(name, cli, held, uploads, monkeypatch):
    number, printed, listeners, listen = signal.Signals[name], [], [], starting._listen
    monkeypatch.setattr(starting, "console", SimpleNamespace(print=lambda text, **_: printed.append(text)))
    monkeypatch.setattr(starting, "as_recognizer", lambda *_, **__: held.asr)
    monkeypatch.setattr(starting, "_listen", lambda *at: listeners.append(listen(*at)) or listeners[0])
    workers, make_worker = [], starting.Worker
    monkeypatch.setattr(starting, "Worker", lambda *each: workers.append(make_worker(*each)) or workers[0])

    def user():
        wait_until(lambda: printed)
        try:
            assert listeners[0].getsockname()[0] == "127.0.0.1"
            url = re.search(r"http://\S+", printed[0])[0]
            connections = [send(url, API, form(held.recording.read_bytes())) for _ in range(2)]
            wait_until(lambda: held.waiting.is_set() and len(held.jobs) == 2)
            assert len(list(uploads.glob("*/*.wav"))) == 1
        finally:
            signal.raise_signal(number)
        wait_until(lambda: workers[0]._is_closing)
        assert ask(url, API, form(b"x"))[0] == 503
        held.go.set()
        return [connection.getresponse().status for connection in connections]

    usual = signal.default_int_handler if name == "SIGINT" else signal.SIG_DFL
    before = signal.signal(number, usual)
    with ThreadPoolExecutor(1) as thread:
        statuses = thread.submit(user)
        assert cli("serve", "model", "--port", 0).status == 0
    assert signal.signal(number, before) == usual
    assert statuses.result() == [503, 503]
    assert (held.batches, list(uploads.iterdir()), listeners[0].fileno()) == (2, [], -1)


@pytest.mark.parametrize("path", [API, PAGE])
def test_abandoned_requests_stop_at_the_next_batch(path, held, uploads):
    with Server(held.asr, port=0) as server:
        connections = [send(server.url, path, form(held.recording.read_bytes())) for _ in range(2)]
        wait_until(lambda: held.waiting.is_set() and len(held.jobs) == 2)
        for connection in connections:
            connection.close()
        wait_until(lambda: not any(job.is_wanted for job in held.jobs))
        held.go.set()
        wait_until(lambda: all(job.answer.done() for job in held.jobs))
        assert (held.batches, list(uploads.iterdir())) == (2, [])
        assert all(job.upload.closed for job in held.jobs)


def test_uploads_are_deleted_whatever_becomes_of_them(server, talk, uploads):
    for content, status in ((talk.read_bytes(), 200), (b"x" * 1_500_000, 400)):
        assert ask(server.url, API, form(content, "../../a.wav"))[0] == status
        assert list(uploads.parent.rglob("*")) == [uploads]
    assert "done" in page_messages(server.url, talk.read_bytes())[-1]
    assert list(uploads.iterdir()) == []


def test_a_server_that_starts_deletes_what_a_killed_one_left_and_nothing_else(held, uploads, tmp_path):
    with Server(held.asr, port=0) as server:
        connection = send(server.url, API, form(held.recording.read_bytes()))
        wait_until(held.waiting.is_set)
        killed = shutil.copytree(uploads, tmp_path / "killed")  # The same files, which no process has locked.
        in_use = sorted(uploads.rglob("*"))
        Server(held.asr, port=0).close()
        assert sorted(uploads.rglob("*")) == in_use != []
        held.go.set()
        assert connection.getresponse().status == 200
    shutil.copytree(killed, uploads, dirs_exist_ok=True)
    (other := uploads / "newaconf-upload-notes").mkdir()
    Server(held.asr, port=0).close()
    assert list(uploads.iterdir()) == [other]


def test_too_large_a_body_is_refused_before_it_has_been_sent(server):
    with begin_upload(server.url, Content_Length=10**10) as connection:
        assert connection.getresponse().status == 413
    with begin_upload(server.url, Transfer_Encoding="chunked") as connection:
        unfinished = form(bytes(3_000_000))[:-100]
        connection.send(b"%x\r\n%b\r\n" % (len(unfinished), unfinished))
        response = connection.getresponse()
        assert (response.status, "larger than 2 MB" in json.load(response)["error"]["message"]) == (413, True)


def test_a_small_file_of_many_hours_is_decoded_only_to_the_limit(server, tmp_path):
    soundfile.write(path := tmp_path / "silence.flac", np.zeros(3600 * 4000, np.int16), 4000)
    damaged_later = path.read_bytes()[:20_000] + bytes(5000) + path.read_bytes()[25_000:]
    status, body = ask(server.url, API, form(damaged_later, "silence.flac"))
    assert (status, "silence.flac: it is longer than 2 minutes" in body) == (400, True)


def test_stalled_uploads_and_too_many_are_refused(server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(guard, "_SILENCE_SECONDS", 0.05)
        with begin_upload(server.url, Content_Length=1000) as connection:
            assert connection.getresponse().status == 408
    monkeypatch.setattr(guard, "MAX_UPLOADS", 1)
    with begin_upload(server.url, Content_Length=1000):
        wait_until(lambda: ask(server.url, API, form(b""))[0] == 429)
        assert ask(server.url, "/")[0] == 200
    wait_until(lambda: ask(server.url, API, form(b""))[0] == 400)


@pytest.mark.parametrize("body", [b"", b"--edge\r\nnonsense", form(None, model="a"), form(b"x")[:-12]])
def test_a_broken_form_gets_an_error(server, body):
    status, answer = ask(server.url, API, body)
    assert (status, json.loads(answer)["error"]["type"]) == (400, "invalid_request_error")


@pytest.mark.parametrize("kind", [OSError, UserError])
def test_a_fault_is_logged_and_not_shown_and_the_server_goes_on(kind, server, asr, talk, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(asr.model, "encode", Mock(side_effect=kind("/no/such/place")))
        status, body = ask(server.url, API, form(talk.read_bytes()))
    assert (status, "such" in body, "/no/such/place" in caplog.text) == (500, False, True)
    assert ask(server.url, API, form(talk.read_bytes()))[0] == 200


def test_only_its_own_names_and_pages_are_answered(asr):
    with Server(asr, port=0, allow_hosts=["speech.example", "https://Proxy.example:8443/"]) as server:
        port = int(server.url.rpartition(":")[2])
        for headers, is_answered in (
            ({"Origin": server.url}, True),
            ({"Host": f"localhost:{port}", "Origin": f"http://localhost:{port}"}, True),
            ({"Host": f"[::1]:{port}"}, True),
            ({"Host": "speech.example", "Origin": "https://speech.example"}, True),
            ({"Origin": "https://speech.example"}, True),
            ({"Host": f"other.example:{port}", "Origin": f"http://other.example:{port}"}, False),
            ({"Host": "proxy.example", "Origin": "https://proxy.example:8443"}, True),
            ({"Origin": "https://proxy.example:8444"}, False),
            ({"Host": "localhost.other.example"}, False),
            ({"Host": "["}, False),
            ({"Origin": "https://other.example"}, False),
            ({"Origin": f"http://127.0.0.1:{port + 1}"}, False),
            ({"Origin": "null"}, False),
        ):
            statuses = [ask(server.url, *each, **headers)[0] for each in (["/"], [API, b""], [PAGE, b""])]
            assert statuses == ([200, 400, 400] if is_answered else [403] * 3), headers


def test_no_other_file_is_served_or_read(server, talk, tmp_path):
    (secret := tmp_path / "secret.txt").write_text("secret")
    for path in ("/index.html", "/app.py", "/page/page.js", "/../app.py", "/%2e%2e/app.py", str(secret)):
        assert ask(server.url, path)[0] == 404
    assert ask(server.url, API)[0] == 405
    assert ask(server.url, API, form(None, file=talk))[0] == 400
    assert (
        ask(server.url, API, form(f"ffconcat version 1.0\nfile '{talk}'\n".encode(), "a.ffconcat"))[0] == 400
    )
    manifest = json.dumps({"audio_filepath": str(talk)}).encode()
    assert ask(server.url, API, form(manifest, "a.jsonl"))[0] == 400
    assert ask(server.url, PAGE, form(talk.read_bytes(), speakers=secret))[0] == 400  # Not as an RTTM file.


def test_no_url_that_a_client_names_is_fetched(server):
    with socket.create_server(("127.0.0.1", 0)) as decoy:
        url = f"http://127.0.0.1:{decoy.getsockname()[1]}/a.wav"
        playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:9,\n{url}\n#EXT-X-ENDLIST\n".encode()
        for body in (form(None, file=url), form(None, url=url), form(playlist, "a.m3u8"), form(b"x", url)):
            assert ask(server.url, API, body)[0] == 400
        decoy.setblocking(False)
        with pytest.raises(BlockingIOError):
            decoy.accept()


@pytest.mark.parametrize("has_encoder", [True, False])
def test_it_connects_to_nothing_even_without_the_voice_encoder(has_encoder, asr, talk, monkeypatch, caplog):
    own, others = [], []

    def only_to_the_server(function, address_of):
        def checked(*arguments, **options):
            if address_of(arguments) not in own:
                others.append(arguments)
                raise OSError
            return function(*arguments, **options)

        return checked

    monkeypatch.setattr(socket.socket, "connect", only_to_the_server(socket.socket.connect, lambda a: a[1]))
    monkeypatch.setattr(socket, "getaddrinfo", only_to_the_server(socket.getaddrinfo, lambda a: a[:2]))
    monkeypatch.setattr(subprocess, "run", only_to_the_server(None, lambda a: None))
    if not has_encoder:
        monkeypatch.setattr(encoder, "_weights_at_hand", lambda: None)
    with Server(asr, port=0) as server:
        own.append(("127.0.0.1", int(server.url.rpartition(":")[2])))
        assert ("How many people speak" in ask(server.url, "/")[1]) == has_encoder
        assert ask(server.url, PAGE, form(talk.read_bytes(), speakers=2))[0] == (200 if has_encoder else 400)
        assert ask(server.url, API, form(talk.read_bytes()))[0] == 200
    assert others == []
    assert ("pip install --no-deps resemblyzer" in caplog.text) != has_encoder


def test_the_page_is_told_of_a_recording_that_is_cut_off_or_silent(server, tmp_path, caplog):
    for samples, warning in (
        (bursts(3 * RATE), "the file is cut off"),
        (np.zeros(3 * RATE), "no speech was"),
    ):
        soundfile.write(tmp_path / "a.wav", samples, RATE)
        messages = page_messages(server.url, (tmp_path / "a.wav").read_bytes()[:-9000], "C:\\mine\\b.wav")
        assert messages[-1]["done"]["warnings"][-1].startswith(f"b.wav: {warning}")
        assert caplog.messages[-1].startswith(f"b.wav: {warning}")


def test_the_python_of_the_guide_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    save_model(tiny_model(), "exp/model")
    soundfile.write("clip.wav", bursts(RATE), RATE)
    exec(python_blocks("docs/serving.md")[-1], {})
    assert capsys.readouterr().out.strip() == newaconf.load("exp/model").transcribe("clip.wav").text != ""


def test_each_segment_comes_with_its_own_samples(server, asr, talk):
    samples, _ = soundfile.read(talk, dtype="int16")
    sent = [each["segment"] for each in page_messages(server.url, talk.read_bytes()) if "segment" in each]
    for each, segment in zip(sent, asr.transcribe(talk).segments, strict=True):
        sound, _ = soundfile.read(io.BytesIO(base64.b64decode(each["sound"])), dtype="int16")
        np.testing.assert_array_equal(sound, samples[round(segment.start * RATE) : round(segment.end * RATE)])
