"""Speech recognition in pure PyTorch for endangered languages written in Devanagari."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from newaconf.utils.errors import UserError

if TYPE_CHECKING:
    from newaconf import plot
    from newaconf.data.prepare import prepare
    from newaconf.experiments.align import align
    from newaconf.experiments.bundle import bundle
    from newaconf.experiments.tune import tune
    from newaconf.inference import load, transcribe
    from newaconf.lm.build import build_lm
    from newaconf.port.push import push
    from newaconf.scoring import score
    from newaconf.scoring.report import analyze
    from newaconf.serving import serve
    from newaconf.spotting import search
    from newaconf.train.run import distill, finetune

__version__ = "0.4.0"

# Each function is imported when it is first used, so that `import newaconf` does not load torch.
_MODULES = {
    "load": "inference",
    "prepare": "data.prepare",
    "finetune": "train.run",
    "distill": "train.run",
    "build_lm": "lm.build",
    "tune": "experiments.tune",
    "bundle": "experiments.bundle",
    "push": "port.push",
    "transcribe": "inference",
    "search": "spotting",
    "serve": "serving",
    "align": "experiments.align",
    "score": "scoring",
    "analyze": "scoring.report",
}
__all__ = ["UserError", "plot", *_MODULES]


def __getattr__(name: str) -> Any:
    if name == "plot":
        return import_module("newaconf.plot")
    if name not in _MODULES:
        raise AttributeError(f"module 'newaconf' has no attribute '{name}'")
    return getattr(import_module(f"newaconf.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list({*globals(), *__all__})
