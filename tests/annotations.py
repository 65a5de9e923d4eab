"""ELAN files that pympi writes, and TextGrids that Praat itself writes."""

import parselmouth
import pympi
from parselmouth.praat import call


def write_eaf(path, tiers, media=None, participants=None):
    """`tiers` maps a name to its (start, end, text) in ms. "ref>tx" is tx, associated with its parent ref.

    `media` are the arguments of each link. By default there is one, to the WAV of the same name.
    """
    eaf = pympi.Eaf()
    eaf.remove_tier("default")
    eaf.add_linguistic_type("associated", "Symbolic_Association", timealignable=False)
    for link in [{"relpath": f"./{path.stem}.wav"}] if media is None else media:
        eaf.add_linked_file(**{"file_path": "file:///C:/gone/gone.wav", "mimetype": "audio/x-wav", **link})
    for key, annotations in tiers.items():
        parent, _, name = key.rpartition(">")
        participant = (participants or {}).get(name)
        eaf.add_tier(name, "associated" if parent else "default-lt", parent or None, part=participant)
        for start, end, text in annotations:
            if parent:
                eaf.add_ref_annotation(name, parent, (start + end) // 2, text)
            else:
                eaf.add_annotation(name, start, end, text)
    path.parent.mkdir(parents=True, exist_ok=True)
    eaf.to_file(path)
    return path


def write_textgrid(path, tiers, form="text", seconds=20):
    """`tiers` is as for `write_eaf`, or has (time, text) for a point tier."""
    points = [str(n) for n, items in enumerate(tiers.values()) if items and len(items[0]) == 2]
    grid = call("Create TextGrid", 0, seconds, " ".join(map(str, range(len(tiers)))), " ".join(points))
    for number, (name, items) in enumerate(tiers.items(), 1):
        call(grid, "Set tier name", number, name)
        if str(number - 1) in points:
            for time, text in items:
                call(grid, "Insert point", number, time / 1000, text)
            continue
        for time in {time for item in items for time in item[:2]} - {0, seconds * 1000}:
            call(grid, "Insert boundary", number, time / 1000)
        for start, end, text in items:
            interval = call(grid, "Get interval at time", number, (start + end) / 2000)
            call(grid, "Set interval text", number, interval, text)
    path.parent.mkdir(parents=True, exist_ok=True)
    call(grid, f"Save as {form} file", str(path))
    return path


def read_with_praat(path):
    """Each tier's intervals as (start, end, text) in ms, the empty ones too."""
    grid = parselmouth.read(str(path))

    def interval(tier, number):
        times = (call(grid, f"Get {side} time of interval", tier, number) for side in ("start", "end"))
        return *(round(time * 1000) for time in times), call(grid, "Get label of interval", tier, number)

    return {
        call(grid, "Get tier name", tier): [
            interval(tier, number) for number in range(1, call(grid, "Get number of intervals", tier) + 1)
        ]
        for tier in range(1, call(grid, "Get number of tiers") + 1)
    }
