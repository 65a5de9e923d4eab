"""The answers of OpenAI's `POST /v1/audio/transcriptions`, in each of its formats."""

import json
import math
from dataclasses import dataclass
from typing import Any

from starlette.datastructures import FormData
from starlette.responses import JSONResponse, PlainTextResponse, Response

from newaconf.formats import Segment, to_srt, to_vtt
from newaconf.serving.guard import Refusal
from newaconf.serving.worker import Result

_FORMATS = ("json", "text", "srt", "vtt", "verbose_json")
_GRANULARITIES = "timestamp_granularities"
_LOWEST_CONFIDENCE = 1e-9  # JSON has no infinity.


@dataclass(frozen=True)
class Wanted:
    """What a request asks for. Its other fields, such as `model`, `prompt` and `language`, change nothing."""

    format: str
    granularities: frozenset[str]
    is_streamed: bool

    @classmethod
    def from_form(cls, form: FormData, *, has_word_times: bool) -> "Wanted":
        format = str(form.get("response_format") or "json")
        if format not in _FORMATS:
            raise Refusal(400, f"response_format must be one of {', '.join(_FORMATS)}.", "response_format")
        granularities = frozenset(
            map(str, form.getlist(f"{_GRANULARITIES}[]") + form.getlist(_GRANULARITIES))
        )
        if not granularities <= {"word", "segment"}:
            raise Refusal(400, f"{_GRANULARITIES} takes word, segment, or both.", _GRANULARITIES)
        if "word" in granularities and format != "verbose_json":
            raise Refusal(400, "The times of words need response_format=verbose_json.", _GRANULARITIES)
        if "word" in granularities and not has_word_times:
            raise Refusal(400, "This model gives the times of segments, but not of words.", _GRANULARITIES)
        is_streamed = str(form.get("stream")).lower() == "true"
        if is_streamed and format not in ("json", "text"):
            raise Refusal(400, "Only the formats json and text can be streamed.", "stream")
        return cls(format, granularities or frozenset({"segment"}), is_streamed)

    def response(self, result: Result, language: str) -> Response:
        transcript = result.transcript
        if self.is_streamed:
            return _events(transcript.text)
        if self.format == "text":
            return PlainTextResponse(f"{transcript.text}\n")
        if self.format in ("srt", "vtt"):
            return PlainTextResponse((to_srt if self.format == "srt" else to_vtt)(transcript.segments))
        usage = {"type": "duration", "seconds": math.ceil(result.seconds)}
        body: dict[str, Any] = {"text": transcript.text, "usage": usage}
        if self.format == "verbose_json":
            body |= {"task": "transcribe", "language": language, "duration": round(result.seconds, 3)}
            if "segment" in self.granularities:
                body["segments"] = [_segment(*each) for each in enumerate(transcript.segments)]
            if "word" in self.granularities:
                body["words"] = [
                    {"word": word.text, "start": word.start, "end": word.end} for word in transcript.words
                ]
        return JSONResponse(body)


def _segment(number: int, segment: Segment) -> dict[str, Any]:
    """Apps drop a segment by Whisper's own measures, so those that are lacking get values that keep it."""
    confidence = 1.0 if segment.confidence is None else max(segment.confidence, _LOWEST_CONFIDENCE)
    own = {"id": number, "start": segment.start, "end": segment.end, "text": segment.text}
    lacking = {"seek": 0, "tokens": [], "temperature": 0.0, "compression_ratio": 1.0, "no_speech_prob": 0.0}
    return own | {"avg_logprob": math.log(confidence)} | lacking


def _events(text: str) -> Response:
    events = {"type": "transcript.text.delta", "delta": text}, {"type": "transcript.text.done", "text": text}
    return Response(
        "".join(f"data: {json.dumps(each)}\n\n" for each in events), media_type="text/event-stream"
    )
