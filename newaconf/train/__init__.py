"""Training, from scratch or from a model, and what prepares for it or follows it."""

from newaconf.train.config import FreezeConfig, OptimizerConfig, TrainConfig, load_config
from newaconf.train.danda import balanced_logistic_regression, best_threshold, fit_danda
from newaconf.train.dataset import MicroBatches
from newaconf.train.distributed import Processes, run_in_processes
from newaconf.train.optimizers import Muon, Schedule
from newaconf.train.pseudo_label import write_pseudo_labels
from newaconf.train.rnnt_loss import transducer_loss
from newaconf.train.run import TrainResult, distill, train
from newaconf.train.run_folder import Progress, RunFolder
from newaconf.train.tasks import Batch, CtcTask, Task, WhisperTask, starting_task
from newaconf.train.trainer import Callback, Trainer, TrainStep
