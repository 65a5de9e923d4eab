import random

from newaconf.audio import Clip
from newaconf.data import overlap, overlapping, overlapping_record, record_clips


def test_overlaps_are_those_of_comparing_every_pair(tmp_path):
    (path := tmp_path / "long.wav").write_bytes(b"only its hash is read")
    chance = random.Random(0)

    def seconds(clip):
        channels = [clip.channel] if clip.channel else [1, 2]
        end = 400 if clip.duration is None else int(clip.offset + clip.duration)
        return {(channel, second) for channel in channels for second in range(int(clip.offset), end)}

    def draw():
        duration = None if chance.random() < 0.02 else chance.choice([1, 2, 3, 30])
        return Clip(path, chance.randrange(300), duration, chance.choice([None, 1, 2]))

    for _ in range(20):
        clips, others = ([draw() for _ in range(20)] for _ in "ab")
        expected = [any(seconds(clip) & seconds(other) for other in others) for clip in clips]
        assert overlapping(clips, others) == expected
        assert overlapping_record(clips, record_clips(others, {})) == expected


def test_a_clip_of_a_long_recording_is_compared_only_with_its_neighbours(tmp_path, monkeypatch):
    (path := tmp_path / "long.wav").write_bytes(b"only its hash is read")
    compared = []
    monkeypatch.setattr(overlap, "_shared_seconds", lambda *spans: compared.append(spans) or 0)
    clips, others = ([Clip(path, 4 * number + shift, 3) for number in range(500)] for shift in (0, 2))
    overlapping(clips, others)
    overlapping_record(clips, record_clips(others, {}))
    assert len(compared) <= 4 * len(clips)
