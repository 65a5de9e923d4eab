"""Reading ARPA files, as KenLM, SRILM and IRSTLM write them."""

import codecs
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import count, islice
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from newaconf.lm.arpa_lines import Rows, split_rows
from newaconf.lm.ngrams import END_ID, SPECIAL_UNITS, START_ID, UNKNOWN_ID, NGrams, Order
from newaconf.lm.word_index import MISSING, WordIndex
from newaconf.utils.errors import UserError
from newaconf.utils.files import StrPath, reading

_LOG_ZERO = -99.0  # What an ARPA file writes for a probability of zero.
_MAX_ORDER = 32
_MAX_LINE_BYTES = 1 << 20
_BLOCK_BYTES = 1 << 20  # No more than a line may have, so that only a block's last line can be too long.
_BLOCKS_PER_PART = 32
_HIGHEST_LOG_PROB = 1e-3  # IRSTLM rounds some certainties to just over zero.
_HEADER_LINE = re.compile(rb"ngram\s+(\d{1,3})\s*=\s*(\d{1,18})")
_MARKER_LINE = re.compile(rb"^[ \t\r\v\f]*(\\\S*).*\n", re.MULTILINE)
_OTHER_UNKNOWN = b"<UNK>"  # It stands for <unk>, as in KenLM.
_CUT_OFF, _TOO_LONG = "the file is cut off before \\end\\", "the line is longer than 1 MiB"

# From the places of some fields to their ids.
_Numbering = Callable[[Rows, NDArray[np.int64]], NDArray[np.int32]]


def read_arpa(path: StrPath) -> NGrams:
    """Read a model, gzipped if its name says so. A missing <unk> is made as likely as the rarest word."""
    with open_arpa(Path(path)) as arpa:
        orders = [_joined(parts, length) for length, parts in enumerate(arpa.orders(), 1)]
        return NGrams(arpa.vocabulary, orders)


@contextmanager
def open_arpa(path: Path) -> Iterator["ArpaReader"]:
    """`read_arpa` for a model whose n-grams should not all be in memory at once."""
    with reading(path) as stream:
        yield ArpaReader(path, stream)


class ArpaReader:
    """Reads the header and the `vocabulary` at once, and the longer n-grams as `orders` is gone through.

    Each section of the file is read up to the marker that opens the next, such as `\\2-grams:`.
    """

    def __init__(self, path: Path, stream: IO[bytes]) -> None:
        self._path, self._stream = path, stream
        self._unread = b""  # What followed the last marker in its block.
        self._number, self._marker = 0, b""  # The last line's number, and the last marker.
        self._counts = self._header()

        special_ids = {unit.encode(): index for index, unit in enumerate(SPECIAL_UNITS)}
        ids = defaultdict(count(len(special_ids)).__next__, special_ids | {_OTHER_UNKNOWN: UNKNOWN_ID})

        def to_ids(rows: Rows, places: NDArray[np.int64]) -> NDArray[np.int32]:
            return np.fromiter(map(ids.__getitem__, rows.text(places)), np.int32)

        unigrams = _joined(self._section(1, to_ids), 1)
        del ids[_OTHER_UNKNOWN]
        self.vocabulary = [unit.decode() for unit in ids]
        self._unigrams = self._in_vocabulary_order(unigrams, self.vocabulary)

    def orders(self) -> Iterator[Iterable[Order]]:
        """The n-grams of each length, in parts. One length must be used up before the next is asked for."""
        yield [self._unigrams]
        index = WordIndex([*map(str.encode, self.vocabulary), _OTHER_UNKNOWN])

        def to_ids(rows: Rows, places: NDArray[np.int64]) -> NDArray[np.int32]:
            ids = rows.ids(places, index)
            ids[ids == len(self.vocabulary)] = UNKNOWN_ID
            return ids

        def parts(length: int) -> Iterator[Order]:
            section = self._section(length, to_ids)
            while len((part := _joined(islice(section, _BLOCKS_PER_PART), length)).ids):
                yield part

        yield from map(parts, range(2, len(self._counts) + 1))
        self._expect("\\end\\")

    def _header(self) -> list[int]:
        """The number of n-grams of each length, as the file claims them."""
        lines = iter(self._line, b"")
        if not any(line.removeprefix(codecs.BOM_UTF8).strip() == b"\\data\\" for line in lines):
            raise UserError(f"{self._path} is not an ARPA file in UTF-8: it has no \\data\\ line.")
        counts: list[int] = []
        for fields in filter(None, map(bytes.split, lines)):
            if fields[0].startswith(b"\\"):
                self._marker = fields[0]
                break
            entry = _HEADER_LINE.fullmatch(b" ".join(fields))
            if not entry or int(entry[1]) != len(counts) + 1:
                raise self._error(f"expected 'ngram {len(counts) + 1}=COUNT'")
            if len(counts) == _MAX_ORDER:
                raise self._error(f"the order is over {_MAX_ORDER}")
            counts.append(int(entry[2]))
        else:
            raise self._error(_CUT_OFF)
        if not counts:
            raise self._error("the header counts no n-grams")
        return counts

    def _section(self, length: int, to_ids: _Numbering) -> Iterator[Order]:
        """The n-grams of one `length`, a block at a time, up to the next marker."""
        self._expect(f"\\{length}-grams:")
        listed, marker = 0, None
        while not marker:
            text = self._whole_lines()
            marker = _MARKER_LINE.search(text) if b"\\" in text else None
            rows, lines = split_rows(text[: marker.start()] if marker else text)
            if len(rows.lines):
                yield self._parsed(rows, length, to_ids)
            listed, self._number = listed + len(rows.lines), self._number + lines
        self._marker, self._number = marker[1], self._number + 1
        self._unread = text[marker.end() :] + self._unread
        if listed != (claimed := self._counts[length - 1]):
            raise self._error(f"the header promises {claimed} {length}-grams, but there are {listed}")

    def _parsed(self, rows: Rows, length: int, to_ids: _Numbering) -> Order:
        """Each row has a log-probability, the units, and perhaps a back-off."""
        has_backoff = rows.widths == length + 2
        log_probs, is_malformed = rows.numbers(rows.firsts)
        backoffs = np.zeros_like(log_probs)
        backoffs[has_backoff], bad_backoffs = rows.numbers(rows.firsts[has_backoff] + length + 1)
        is_malformed[has_backoff] |= bad_backoffs
        is_malformed |= ~has_backoff & (rows.widths != length + 1)
        # A malformed row may have too few fields.
        places = (rows.firsts[:, None] + np.arange(1, length + 1)).clip(max=len(rows.bounds) - 1)
        ids = to_ids(rows, places.ravel()).reshape(-1, length)
        is_probability = (log_probs < _HIGHEST_LOG_PROB) & (backoffs < -_LOG_ZERO)  # NaN fails both.
        is_faulty = is_malformed | ~is_probability
        is_faulty[np.flatnonzero(ids == MISSING) // length] = True
        if is_faulty[row := is_faulty.argmax()]:
            if is_malformed[row]:
                reason = f"expected a score, a {length}-gram and perhaps a back-off"
            elif unlisted := rows.text(places[row][ids[row] == MISSING]):
                reason = f"'{unlisted[0].decode()}' is not among the 1-grams"
            else:
                reason = "a score is not the logarithm of a probability"
            raise self._error(reason, self._number + 1 + rows.lines[row])
        return Order(ids, *(each.clip(min=_LOG_ZERO).astype(np.float32) for each in (log_probs, backoffs)))

    def _in_vocabulary_order(self, unigrams: Order, vocabulary: list[str]) -> Order:
        """The unigrams, with exactly one for each unit of `vocabulary` and a usable one for <unk>."""
        unigrams = _without_spare_markers(unigrams)
        ids = unigrams.ids[:, 0]
        listings = np.bincount(ids, minlength=len(vocabulary))
        if listings.max() > 1:
            raise self._error(f"the 1-grams above list '{vocabulary[listings.argmax()]}' twice")
        if not listings[[START_ID, END_ID]].all():
            raise self._error("the 1-grams above must include <s> and </s>")
        rarest = unigrams.log_probs[(ids != START_ID) & (unigrams.log_probs > _LOG_ZERO)].min(initial=0)
        log_probs = np.full(len(vocabulary), rarest, np.float32)
        backoffs = np.zeros_like(log_probs)
        log_probs[ids], backoffs[ids] = unigrams.log_probs, unigrams.backoffs
        if log_probs[UNKNOWN_ID] <= _LOG_ZERO:  # A closed vocabulary would bar every OOV word.
            log_probs[UNKNOWN_ID] = rarest
        return Order(np.arange(len(vocabulary), dtype=np.int32)[:, None], log_probs, backoffs)

    def _line(self) -> bytes:
        line = self._stream.readline(_MAX_LINE_BYTES + 1)
        self._number += bool(line)
        if len(line) > _MAX_LINE_BYTES:
            raise self._error(_TOO_LONG)
        return line

    def _whole_lines(self) -> bytes:
        """The next block. Its last line has a line feed, even where the file has none."""
        text, self._unread = self._unread, b""
        text = text or self._stream.read(_BLOCK_BYTES) + self._stream.readline(_MAX_LINE_BYTES + 1)
        if not text:
            raise self._error(_CUT_OFF)
        last = text.rfind(b"\n", 0, -1) + 1
        if len(text) - last <= _MAX_LINE_BYTES:
            return text if text.endswith(b"\n") else text + b"\n"
        if not last:
            raise self._error(_TOO_LONG, self._number + 1)
        self._unread = text[last:]  # It is no fault if it comes after the end.
        return text[:last]

    def _expect(self, marker: str) -> None:
        if self._marker != marker.encode():
            raise self._error(f"by the header, {marker} should come here")

    def _error(self, reason: str, number: int | None = None) -> UserError:
        where = f"{self._path}:{number or self._number}"
        return UserError(f"{where}: {reason}. Copy or estimate the language model again.")


def _joined(parts: Iterable[Order], length: int) -> Order:
    parts = [Order(np.zeros((0, length), np.int32), np.zeros(0, np.float32), np.zeros(0, np.float32)), *parts]
    return Order(
        np.concatenate([part.ids for part in parts]),
        np.concatenate([part.log_probs for part in parts]),
        np.concatenate([part.backoffs for part in parts]),
    )


def _without_spare_markers(unigrams: Order) -> Order:
    """Keep one line each for <unk>, <s> and </s>: the likeliest of those that are neither 0 nor 1.

    A popular recipe for wav2vec2 adds a copy of the line of <s> as a second </s>, so its score is 0 or
    `_LOG_ZERO`. And a text that has <UNK> gives it a line beside the estimator's own <unk>.
    """
    scores, kept = unigrams.log_probs, np.ones(len(unigrams.ids), bool)
    for marker in range(len(SPECIAL_UNITS)):
        rows = np.flatnonzero(unigrams.ids[:, 0] == marker)
        ranked = sorted(rows, key=lambda row: (not _LOG_ZERO < scores[row] < 0, -scores[row]))
        kept[ranked[1:]] = False
    return Order(unigrams.ids[kept], scores[kept], unigrams.backoffs[kept])
