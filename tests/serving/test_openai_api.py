"""The API, through OpenAI's own client and checked against its own types."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import soundfile
import srt
import webvtt
from openai.types.audio import Transcription, TranscriptionVerbose

import newaconf
from newaconf.model import save_model
from newaconf.serving import Server
from tests.helpers import RATE, bursts, read_jsonl, tiny_model
from tests.serving.clients import official
from tests.whispers import tiny_whisper


@pytest.fixture
def create(server):
    with official(server.url) as client:
        yield lambda file, **options: client.audio.transcriptions.create(
            file=file, model="whisper-1", **options
        )


def test_each_format_holds_the_transcript(create, asr, talk):
    expected = asr.transcribe(talk)
    assert len(expected.segments) > 1
    answer = create(talk, language="ne", prompt="ignored", temperature=0.2)
    assert Transcription.model_validate(answer.to_dict()).text == expected.text
    assert create(talk, response_format="text") == f"{expected.text}\n"
    cues = list(srt.parse(create(talk, response_format="srt")))
    assert " ".join(cue.content for cue in cues) == expected.text
    assert cues[0].start.total_seconds() == expected.segments[0].start
    assert [cue.text for cue in webvtt.from_string(create(talk, response_format="vtt"))] == [
        cue.content for cue in cues
    ]
    delta, done = create(talk, stream=True)
    assert delta.delta == done.text == expected.text


@pytest.mark.parametrize("granularities", [[], ["word"], ["segment", "word"]])
def test_verbose_json_has_the_times_that_are_asked_for(create, asr, talk, granularities):
    expected = asr.transcribe(talk)
    answer = create(talk, response_format="verbose_json", timestamp_granularities=granularities)
    answer = TranscriptionVerbose.model_validate(answer.to_dict())
    assert answer.duration == pytest.approx(soundfile.info(talk).duration, abs=1e-3)
    assert [(each.word, each.start, each.end) for each in answer.words or ()] == [
        (each.text, each.start, each.end) for each in expected.words if "word" in granularities
    ]
    assert [(each.text, each.start, each.end) for each in answer.segments or ()] == [
        (each.text, each.start, each.end) for each in expected.segments if granularities != ["word"]
    ]


def test_ten_requests_at_once_get_what_they_get_one_at_a_time(create, shared):
    rows = read_jsonl(shared / "data/slr43/test.jsonl")[:10]
    paths = [shared / "data/slr43" / row["audio_filepath"] for row in rows]

    def answer(path):  # All have one name, as the recordings of ten phones may.
        options = {"response_format": "verbose_json", "timestamp_granularities": ["word", "segment"]}
        return create(("audio", path.read_bytes()), **options).to_dict()

    alone = list(map(answer, paths))
    with ThreadPoolExecutor(10) as threads:
        assert list(threads.map(answer, paths)) == alone
    assert len({each["text"] for each in alone}) == 10


def test_the_model_is_listed(server):
    with official(server.url) as client:
        (model,) = client.models.list()
        assert openai.types.Model.model_validate(model.to_dict()).id == "newaconf"
        assert client.models.retrieve(model.id) == model


@pytest.mark.parametrize(
    ("content", "options", "param", "message"),
    [
        (b"", {}, "file", "notes.wav: the file is empty"),
        (b"Dear diary", {}, "file", "notes.wav: not an audio file"),
        (b"x", {"response_format": "eaf"}, "response_format", "response_format must be one of json, text"),
        (b"x", {"timestamp_granularities": ["word"]}, "timestamp_granularities", "The times of words need"),
        (
            b"x",
            {"timestamp_granularities": ["line"]},
            "timestamp_granularities",
            "timestamp_granularities takes",
        ),
        (b"x", {"response_format": "srt", "stream": True}, "stream", "Only the formats json and text"),
    ],
)
def test_errors_have_the_shape_that_the_client_reads(create, content, options, param, message):
    with pytest.raises(openai.BadRequestError) as caught:
        create(("notes.wav", content), **options)
    assert (caught.value.type, caught.value.param) == ("invalid_request_error", param)
    assert caught.value.body["message"].startswith(message)


def test_the_client_is_told_that_a_file_is_too_large(create):
    for size in (2_000_001, 20_000_000):
        with pytest.raises(openai.APIStatusError, match=r"413.*larger than 2 MB"):
            create(("a.wav", bytes(size)))


def test_a_whisper_gives_segments_and_says_that_it_has_no_word_times(tmp_path):
    tiny_whisper(tmp_path / "whisper")
    soundfile.write(clip := tmp_path / "a.wav", bursts(RATE), RATE)
    with Server(tmp_path / "whisper", port=0) as server, official(server.url) as client:
        options = {"file": clip, "model": "any", "response_format": "verbose_json"}
        answer = TranscriptionVerbose.model_validate(client.audio.transcriptions.create(**options).to_dict())
        assert (answer.text, answer.language) == (
            newaconf.load(tmp_path / "whisper").transcribe(clip).text,
            "ne",
        )
        with pytest.raises(openai.BadRequestError, match="not of words"):
            client.audio.transcriptions.create(**options, timestamp_granularities=["word"])


def test_options_and_the_models_own_language_model_work_as_in_transcribe(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model(tiny_model(), "model")
    soundfile.write(clip := tmp_path / "a.wav", bursts(2 * RATE), RATE)
    (tmp_path / "words.txt").write_text("मख\nकख गम\n", "utf-8")
    (tmp_path / "other.txt").write_text("ग गग\nगगग\n", "utf-8")
    for name in ("words", "other"):
        newaconf.build_lm(f"{name}.txt", f"{name}.arpa", order=2)
    newaconf.bundle("model", lm="words.arpa")

    def serve_once(model, **options):
        with Server(model, **options) as server, official(server.url) as client:
            texts.append(client.audio.transcriptions.create(file=clip, model="any", response_format="text"))

    monkeypatch.setitem(vars(newaconf), "serve", serve_once)
    texts = []
    for options in ("", "--no-lm", "--lm other.arpa", "--no-lm --words words.txt", "--script iso15919"):
        assert cli("serve", "model", "--port", 0, *options.split()).status == 0
        assert texts[-1] == cli("transcribe", "model", clip, *options.split()).out
    assert len(set(texts)) == 5

    with Server("model", port=0, lm="other.arpa") as server, official(server.url) as client:
        (tmp_path / "other.arpa").unlink()  # It was read at the start.
        assert client.audio.transcriptions.create(file=clip, model="any", response_format="text") == texts[2]
