"""Files whose sound is not one unbroken stream."""

import av
import numpy as np
import pytest
import soundfile

from newaconf.audio.read import AudioError, Clip, read_audio
from tests.audio.sounds import sine

RATE = 48_000


def with_a_jump(path, codec, seconds):
    """Twelve seconds with a beep from 8 to 9, whose clock jumps by `seconds` at 4."""
    sound = np.pad(sine(RATE), (8 * RATE, 3 * RATE))
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, rate=RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(sound[None], format="fltp", layout="mono")
        frame.sample_rate, frame.pts = RATE, 0
        for packet in [*stream.encode(frame), *stream.encode(None)]:
            if packet.pts * packet.time_base >= 4:
                packet.pts = packet.dts = packet.pts + round(seconds / packet.time_base)
            container.mux(packet)
    return path


def first_sound(clip):
    return clip.offset + np.argmax(np.abs(read_audio(clip, RATE)) > 0.2) / RATE


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "aac"), ("a.webm", "libopus")])
def test_after_a_dropout_a_sound_has_one_time_wherever_reading_begins(tmp_path, name, codec):
    path = with_a_jump(tmp_path / name, codec, 1.5)
    found = [first_sound(Clip(path, offset)) for offset in (0, 1, 3, 4.5, 9)]
    assert found == pytest.approx([9.5] * 5, abs=0.03)
    assert len(read_audio(Clip(path, 3, 2), RATE)) == 2 * RATE


def test_a_day_of_nothing_is_not_made_up(tmp_path):
    with pytest.raises(AudioError, match=r"clock jumps near 4\.0 s"):
        read_audio(Clip(with_a_jump(tmp_path / "a.webm", "libopus", 86_400)), RATE)


@pytest.mark.parametrize("codec", ["OPUS", "VORBIS"])
def test_ogg_files_joined_end_to_end_do_not_pass_for_the_first(tmp_path, codec):
    parts = [tmp_path / name for name in ("1.ogg", "2.ogg")]
    for part in parts:
        soundfile.write(part, sine(RATE), RATE, codec)
    (tmp_path / "both.ogg").write_bytes(b"".join(part.read_bytes() for part in parts))
    assert len(read_audio(Clip(parts[0]), RATE)) == RATE
    with pytest.raises(AudioError, match="several Ogg files"):
        read_audio(Clip(tmp_path / "both.ogg"), RATE)
