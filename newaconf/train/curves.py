"""A run's loss and error rates by epoch: as a picture, and in TensorBoard or Weights & Biases."""

import importlib.util
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, get_args

from newaconf.train.run_folder import EpochMetrics
from newaconf.utils.errors import UserError, require

Dashboard = Literal["tensorboard", "wandb"]


def plot_curves(epochs: Sequence[EpochMetrics]) -> bytes:
    """Return a PNG with a panel each for the loss, the CER and the WER. It needs no installed font."""
    from newaconf.plot import to_png, training_curves  # Matplotlib is slow to load.

    return to_png(training_curves(epochs, width=8))


def check_dashboard_installed(name: Dashboard | None) -> None:
    require(name in (None, *get_args(Dashboard)), f"Cannot log to '{name}'. Choose tensorboard or wandb.")
    require(
        name is None or importlib.util.find_spec(name) is not None,
        f"Logging to {name} needs its package. Run `pip install {name}`.",
    )


@contextmanager
def open_dashboard(
    name: Dashboard | None, folder: Path, settings: Mapping[str, object]
) -> Iterator[Callable[[EpochMetrics], None]]:
    """Yield a function that logs an epoch's metrics. Neither audio nor text is sent."""
    if name == "tensorboard":
        from torch.utils.tensorboard import SummaryWriter

        def log(metrics: EpochMetrics) -> None:
            for key, value in metrics.items():
                if value is not None:
                    writer.add_scalar(key, value, metrics["step"])
            writer.flush()

        with SummaryWriter(folder / "tensorboard") as writer:
            yield log
    elif name == "wandb":
        import wandb

        quiet = wandb.Settings(console="off", disable_git=True)  # The log names clips.
        try:
            run = wandb.init(dir=folder, group=folder.resolve().name, config=dict(settings), settings=quiet)
        except wandb.Error as error:
            raise UserError(f"Weights & Biases did not start: {error}") from None
        with run:
            yield lambda metrics: run.log(dict(metrics), step=metrics["step"])
    else:
        yield lambda _: None
