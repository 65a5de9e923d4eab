import copy

import numpy as np
import pytest
import torch

from newaconf.model.config import TransducerConfig
from newaconf.model.spec_augment import SpecAugmentConfig
from newaconf.train.config import OptimiserConfig, TrainConfig
from newaconf.train.examples import Example
from newaconf.train.muon import Muon
from newaconf.train.stepper import Stepper, choose_precision
from tests.helpers import noise, tiny_model

BATCH = [Example(noise(6000, 1), [2, 3, 3]), Example(noise(4000, 2), [4])]
UNMASKED = SpecAugmentConfig(frequency_masks=0, time_masks=0)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def learnt(stepper):
    state = stepper.state_dict()
    return copy.deepcopy([state["model"], [optimiser["state"] for optimiser in state["optimisers"]]])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize(
    "bad", [Example(np.full(4000, np.nan, np.float32), [2]), Example(noise(1000), [2, 2])]
)
def test_a_non_finite_batch_changes_nothing_and_learning_goes_on(device, precision, bad):
    config = TrainConfig(precision=precision, optimiser=OptimiserConfig("muon"), spec_augment=UNMASKED)
    stepper = Stepper(tiny_model(transducer=TransducerConfig(16, 1, 16)).to(device), config)
    losses = [stepper.step([BATCH], 3e-3) for _ in range(3)]
    before = learnt(stepper)
    assert stepper.step([BATCH, [bad]], 3e-3) is None
    torch.testing.assert_close(learnt(stepper), before, atol=0, rtol=0)
    assert stepper.step([BATCH], 3e-3) < losses[-1]


def test_an_fp16_overflow_lowers_the_scale_until_steps_succeed():
    stepper = Stepper(tiny_model(), TrainConfig(precision="fp16"))
    stepper.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
    losses = [stepper.step([BATCH], 1e-3) for _ in range(16)]
    assert losses[0] is None
    assert losses[-1] is not None


def test_accumulated_batches_give_the_mean_over_their_clips():
    config = TrainConfig(spec_augment=UNMASKED, optimiser=OptimiserConfig(max_gradient_norm=1e9))

    def first_step(batches):
        stepper = Stepper(tiny_model(), config)
        loss = stepper.step(batches, 1e-3)
        momenta = [state["exp_avg"].flatten() for state in stepper.optimisers[0].state.values()]
        return torch.cat([torch.tensor([loss]), *momenta])

    expected = (2 * first_step([BATCH]) + first_step([BATCH[:1]])) / 3
    torch.testing.assert_close(first_step([BATCH, BATCH[:1]]), expected)


def test_the_gradient_is_clipped():
    stepper = Stepper(tiny_model(), TrainConfig(optimiser=OptimiserConfig(beta1=0, max_gradient_norm=0.5)))
    stepper.step([BATCH], 1e-3)
    gradient = torch.cat([state["exp_avg"].flatten() for state in stepper.optimisers[0].state.values()])
    assert gradient.norm().item() == pytest.approx(0.5, rel=1e-4)


@pytest.mark.parametrize(("capability", "precision"), [((7, 5), "fp16"), ((8, 0), "bf16"), ((9, 0), "bf16")])
def test_a_t4_gets_fp16_and_later_cards_bf16(monkeypatch, capability, precision):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert choose_precision("auto", torch.device("cuda")) == precision
    assert choose_precision("auto", torch.device("cpu")) == "fp32"


def test_muon_follows_torchs_to_the_precision_of_its_bfloat16():
    def trained(optimiser, **options):
        torch.manual_seed(0)
        matrices = [torch.nn.Parameter(torch.ones(shape)) for shape in ((8, 32), (32, 8), (8, 32))]
        stepper = optimiser(matrices, lr=0.1, weight_decay=0.2, **options)
        for _ in range(3):
            for matrix in matrices:
                matrix.grad = torch.randn_like(matrix)
            stepper.step()
        return matrices

    expected = trained(torch.optim.Muon, adjust_lr_fn="match_rms_adamw")
    torch.testing.assert_close(trained(Muon), expected, atol=5e-3, rtol=0)
