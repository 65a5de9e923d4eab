"""The page, in Chromium."""

import os
import re
import shutil
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import groupby
from threading import Thread

import pympi
import pytest
import soundfile
from playwright.sync_api import expect, sync_playwright

import newaconf
from newaconf.serving import Server
from tests.helpers import RATE, bursts
from tests.serving.clients import API, PATIENCE, wait_until

OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
# The page's player is in no document, so this is how a test finds it.
SPY = """{
    const play = Audio.prototype.play;
    Audio.prototype.play = function () { return play.call(window.heard = this); };
}"""
DROP = """([name, text]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([text], name));
    document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
}"""
ASKS_BEFORE_CLOSING = '!dispatchEvent(new Event("beforeunload", { cancelable: true }))'
expect.set_options(timeout=1000 * PATIENCE)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not installed")
    soundfile.write(voice := tmp_path_factory.mktemp("microphone") / "voice.wav", bursts(10 * RATE), RATE)
    microphone = [f"--use-fake-{each}-for-media-stream" for each in ("device", "ui")]
    with sync_playwright() as playwright:
        arguments = [*OFFLINE, *microphone, f"--use-file-for-fake-audio-capture={voice}"]
        yield playwright.chromium.launch(executable_path=chromium, args=arguments)


@pytest.fixture
def page(browser):
    """As wide as a small phone. It must ask for nothing beyond its own origin, and its code must not fail."""
    with browser.new_context(viewport={"width": 340, "height": 700}) as context:
        page, urls, errors = context.new_page(), [], []
        page.set_default_timeout(1000 * PATIENCE)
        page.add_init_script(SPY)
        page.on("request", lambda request: urls.append(request.url.removeprefix("blob:")))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and errors.append(line.text))
        yield page
        assert [url for url in urls if not url.startswith(page.url)] == errors == []


def press(page, name):
    page.get_by_role("button", name=name).click()


def choose(page, path):
    with page.expect_file_chooser() as chooser:
        press(page, "Choose a file")
    chooser.value.set_files(path)


def download(page, name, folder):
    with page.expect_download() as started:
        page.get_by_role("link", name=name).click()
    started.value.save_as(path := folder / started.value.suggested_filename)
    return path


def test_a_conversation_is_read_heard_and_downloaded(page, server, asr, talk, tmp_path):
    expected = asr.transcribe(talk, speakers=2)
    page.goto(server.url)
    choose(page, talk)
    page.get_by_label("How many people speak").select_option("2")
    press(page, "Transcribe")
    expect(page.get_by_role("heading", level=2)).to_have_text(talk.name)
    assert page.locator(".segment p").all_text_contents() == [each.text for each in expected.segments]
    turns = [speaker for speaker, _ in groupby(each.speaker for each in expected.segments)]
    assert page.get_by_role("heading", level=3).all_text_contents() == turns
    assert turns[:3] == ["speaker 1", "speaker 2", "speaker 1"]
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    marks, doubtful = page.locator(".segment mark"), [w.text for w in expected.words if w.confidence < 0.5]
    assert marks.all_text_contents() == doubtful
    assert 0 < len(doubtful) < len(expected.words)
    expect(marks.first).to_have_css("text-decoration-line", "underline")

    last = expected.segments[-1]
    page.locator(".segment p").last.click()
    wait_until(lambda: page.evaluate("heard.currentTime > 0"))
    assert page.evaluate("heard.duration") == pytest.approx(last.end - last.start, abs=0.002)
    page.evaluate("heard.playbackRate = 8")
    expect(page.locator(".playing")).to_have_count(0)

    assert page.evaluate(ASKS_BEFORE_CLOSING)
    for name, format in (("Text", "text"), ("SRT", "srt")):
        written = newaconf.transcribe(asr, talk, format=format, speakers=2).text
        assert download(page, name, tmp_path).read_text("utf-8") == written
    assert not page.evaluate(ASKS_BEFORE_CLOSING)
    eaf = pympi.Eaf(str(download(page, "ELAN", tmp_path)))
    (link,) = eaf.media_descriptors
    assert (link["RELATIVE_MEDIA_URL"], link["MEDIA_URL"]) == (f"./{talk.name}", f"file:///{talk.name}")
    assert eaf.get_annotation_data_for_tier(f"transcription@{last.speaker}")[-1][2] == last.text


def test_a_recording_from_the_microphone_is_transcribed_and_saved_as_wav(page, server, asr, tmp_path):
    page.goto(server.url)
    press(page, "Record")
    press(page, re.compile(r"Stop 0:(0[2-9]|[1-5])"))
    press(page, "Transcribe")
    expect(page.get_by_role("link", name="Text")).to_be_visible()
    saved = download(page, "Save this recording", tmp_path)
    assert (saved.suffix, soundfile.info(saved).format) == (".wav", "WAV")
    assert " ".join(page.locator(".segment p").all_text_contents()) == asr.transcribe(saved).text != ""


def test_bad_files_that_are_dropped_get_clear_errors(page, server):
    page.goto(server.url)
    for name, text, message in (
        ("<i>a.txt", "Dear diary", "not an audio file"),
        ("b.wav", "", "the file is empty"),
    ):
        page.evaluate(DROP, [name, text])
        press(page, "Transcribe")
        expect(page.get_by_role("alert")).to_contain_text(f"{name}: {message}")
    page.evaluate(DROP, ["c.wav", "x" * 2_000_001])
    expect(page.get_by_role("alert")).to_contain_text("c.wav is larger than 2 MB")


def test_progress_is_the_share_that_is_done_and_cancel_stops_the_work(page, held):
    with Server(held.asr, port=0) as server:
        page.goto(server.url)
        choose(page, held.recording)
        press(page, "Transcribe")
        expect(page.locator("#working")).to_contain_text("Transcribing… 25%")  # Two phrases of eight.
        expect(page.get_by_role("progressbar")).to_have_attribute("value", "0.25")
        press(page, "Cancel")
        wait_until(lambda: not held.jobs[0].is_wanted)
        held.go.set()
        expect(page.get_by_role("button", name="Transcribe")).to_be_enabled()
    assert held.batches == 2
    press(page, "Transcribe")
    expect(page.get_by_role("alert")).to_contain_text("Check that the server is running")


def test_another_site_in_the_browser_cannot_use_the_server(browser, held):
    with Server(held.asr, port=0) as server, browser.new_context() as context:
        other_site = ThreadingHTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler)  # Its page is an error's.
        with other_site:
            Thread(target=other_site.serve_forever).start()
            try:
                page = context.new_page()
                page.goto(f"http://127.0.0.1:{other_site.server_port}")
            finally:
                other_site.shutdown()
        form = f'<form method=post enctype=multipart/form-data action="{server.url}{API}">'
        page.set_content(f"{form}<input type=file name=file><button>Send</button></form>")
        page.locator("input").set_input_files(held.recording)
        press(page, "Send")
        expect(page.locator("body")).to_contain_text("does not answer the pages of other sites")
    assert held.jobs == []
