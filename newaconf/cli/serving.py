"""The command that serves a web page and an API."""

from typing import Annotated

from typer import Option

import newaconf
from newaconf.cli.decoding import Script, Words
from newaconf.cli.options import Device, Head, Language, Lm, Model, NoLm, Precision, chosen_lm


def serve(
    model: Model,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="0.0.0.0 lets anyone on the network use it, with no password.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    allow_host: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A name by which others reach it, such as a proxy's; may be repeated."),
    ] = None,
    max_megabytes: Annotated[float, Option(help="Refuse a larger file.")] = 1000,
    max_minutes: Annotated[float, Option(help="Refuse a longer recording.")] = 180,
    head: Head = None,
    lm: Lm = None,
    no_lm: NoLm = False,
    words: Words = None,
    script: Script = None,
    language: Language = None,
    device: Device = None,
    precision: Precision = "auto",
) -> None:
    """Serve a web page that transcribes, and OpenAI's transcription API."""
    newaconf.serve(
        model,
        host=host,
        port=port,
        allow_hosts=allow_host or (),
        max_megabytes=max_megabytes,
        max_minutes=max_minutes,
        head=head,
        lm=chosen_lm(lm, no_lm),
        words=words,
        script=script,
        language=language,
        device=device,
        precision=precision,
    )
