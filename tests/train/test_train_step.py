import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from newaconf.model import TransducerConfig
from newaconf.train import FreezeConfig, Muon, OptimizerConfig, TrainConfig
from newaconf.train.trainer import choose_precision
from tests.helpers import DEVICES, noise, tiny_model
from tests.train.steps import UNMASKED, first_gradient, make_batches, make_train_step

BATCH = [(noise(6000, 1), [2, 3, 3]), (noise(4000, 2), [4])]


def learnt(train_step):
    state = train_step.state_dict()
    return copy.deepcopy([state["model"], [optimizer["state"] for optimizer in state["optimisers"]]])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("bad", [(np.full(4000, np.nan, np.float32), [2]), (noise(1000), [2, 2])])
def test_a_non_finite_batch_changes_nothing_and_learning_goes_on(device, precision, bad):
    config = replace(UNMASKED, precision=precision, optimiser=OptimizerConfig("muon"))
    train_step = make_train_step(tiny_model(transducer=TransducerConfig(16, 1, 16)).to(device), config)
    losses = [train_step(make_batches(BATCH), 3e-3) for _ in range(3)]
    before = learnt(train_step)
    assert train_step(make_batches(BATCH, [bad]), 3e-3).isnan()
    torch.testing.assert_close(learnt(train_step), before, atol=0, rtol=0)
    assert train_step(make_batches(BATCH), 3e-3) < losses[-1]


@pytest.mark.parametrize("device", DEVICES)
def test_a_product_past_the_range_of_fp16_spoils_no_weight_or_statistic(device):
    model = tiny_model(width=64).to(device)
    layer, products = model.encoder.layers[0].feed_forward1.expand, []
    layer.weight.data[0] = 40
    train_step = make_train_step(model, replace(UNMASKED, precision="fp16"))
    train_step.scaler = torch.amp.GradScaler(device, init_scale=1.0)
    assert train_step(make_batches(BATCH), 1e-5).isfinite()
    before = learnt(train_step)
    with (
        layer.register_forward_pre_hook(lambda _, inputs: 0 * inputs[0] + 40),
        layer.register_forward_hook(lambda _, __, output: products.append(output[0, 0, 0])),
    ):
        assert train_step(make_batches(BATCH), 1e-5).isnan()
    assert products[0].isinf()
    torch.testing.assert_close(learnt(train_step), before, atol=0, rtol=0)
    assert train_step(make_batches(BATCH), 1e-5).isfinite()


def test_an_fp16_overflow_lowers_the_scale_until_steps_succeed():
    train_step = make_train_step(tiny_model(), TrainConfig(precision="fp16"))
    train_step.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
    losses = [train_step(make_batches(BATCH), 1e-3) for _ in range(16)]
    assert losses[0].isnan()
    assert losses[-1].isfinite()


def test_accumulated_batches_give_the_mean_over_their_clips():
    def first_step(*batches):
        return first_gradient(make_train_step(tiny_model()), make_batches(*batches))

    expected = (2 * first_step(BATCH) + first_step(BATCH[:1])) / 3
    torch.testing.assert_close(first_step(BATCH, BATCH[:1]), expected)


def test_the_gradient_is_clipped():
    train_step = make_train_step(
        tiny_model(), TrainConfig(optimiser=OptimizerConfig(beta1=0, max_gradient_norm=0.5))
    )
    assert first_gradient(train_step, make_batches(BATCH))[1:].norm().item() == pytest.approx(0.5, rel=1e-4)


def test_a_step_reads_no_value_back_from_its_tensors():
    """On a GPU, each of these operations would make the host wait."""
    called = set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            called.add(operation.overloadpacket.__name__)
            return operation(*arguments, **options or {})

    # Dropout is off, because on a CPU it draws where its mask starts.
    train_step = make_train_step(tiny_model(), TrainConfig(dropout=0, optimiser=OptimizerConfig("muon")))
    step = make_batches(BATCH, BATCH)
    with Recorder():
        train_step(step, 1e-3)
    assert {"_ctc_loss_backward", "_fused_adamw_", "baddbmm"} <= called
    assert not called & {"_local_scalar_dense", "nonzero", "masked_select", "is_nonzero", "equal"}


def changed_parts(config):
    """The parts of a three-layer hybrid in which any weight or statistic moves."""
    model = tiny_model(layers=3, transducer=TransducerConfig(16, 1, 16))
    before, train_step = copy.deepcopy(model.state_dict()), make_train_step(model, config)
    for _ in range(2):
        train_step(make_batches(BATCH), 1e-2)
    names = (name for name, tensor in model.state_dict().items() if not tensor.equal(before[name]))
    return {name.removeprefix("encoder.").removeprefix("layers.").partition(".")[0] for name in names}


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize(
    ("freeze", "learning"),
    [
        (FreezeConfig(), {"subsampler", "0", "1", "2"}),
        (FreezeConfig(True), set()),
        (FreezeConfig(True, except_top_layers=2), {"1", "2"}),
        (FreezeConfig(True, except_top_layers=1, except_subsampler=True), {"subsampler", "2"}),
    ],
)
def test_frozen_parts_keep_their_weights_and_statistics(optimizer, freeze, learning):
    config = TrainConfig(freeze=freeze, optimiser=OptimizerConfig(optimizer))
    assert changed_parts(config) == {"ctc_head", "transducer", *learning}


def test_a_frozen_encoder_gives_in_training_what_it_gives_in_use():
    model = tiny_model()
    audio, lengths = make_batches(BATCH).mine[0][:2]
    expected = model(audio, lengths).frames
    make_train_step(model, TrainConfig(freeze=FreezeConfig(True), dropout=0.5)).task.train()
    torch.testing.assert_close(model(audio, lengths).frames, expected)


@pytest.mark.parametrize(("capability", "precision"), [((7, 5), "fp16"), ((8, 0), "bf16"), ((9, 0), "bf16")])
def test_a_t4_gets_fp16_and_later_cards_bf16(monkeypatch, capability, precision):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert choose_precision("auto", torch.device("cuda"), parameters=1) == precision


@pytest.mark.parametrize(
    ("is_native", "config", "precision"),
    [
        (True, TrainConfig(optimiser=OptimizerConfig("muon")), "bf16"),
        (True, TrainConfig(freeze=FreezeConfig(True)), "fp32"),
        (True, TrainConfig(precision="fp32"), "fp32"),
        (False, TrainConfig(), "fp32"),
    ],
)
def test_a_cpu_gets_bf16_if_it_is_native_and_enough_weights_learn(monkeypatch, is_native, config, precision):
    monkeypatch.setattr("newaconf.train.trainer.has_fast_bf16", lambda _: is_native)
    monkeypatch.setattr("newaconf.train.trainer._MIN_PARAMETERS_FOR_BF16_ON_A_CPU", 1000)
    model, dtypes = tiny_model(), []
    model.ctc_head.register_forward_hook(lambda _, __, output: dtypes.append(output.dtype))
    train_step = make_train_step(model, config)
    assert train_step(make_batches(BATCH), 1e-3).isfinite()
    assert (train_step.precision, dtypes == [torch.bfloat16]) == (precision, precision == "bf16")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_muon_follows_torchs_to_the_precision_of_its_bfloat16(monkeypatch, dtype):
    monkeypatch.setattr("newaconf.train.optimizers._VALUES_IN_A_CORES_CACHE", 1)  # Groups are divided.

    def trained(kind, **options):
        torch.manual_seed(0)
        matrices = [torch.nn.Parameter(torch.ones(shape)) for shape in ((8, 32), (32, 8), (8, 32))]
        groups = [{"params": matrices[::2]}, {"params": matrices[1:2]}]
        optimizer = kind(groups, lr=0.1, weight_decay=0.2, **options)
        for _ in range(3):
            for matrix in matrices:
                matrix.grad = torch.randn_like(matrix)
            optimizer.step()
        return matrices

    expected = trained(torch.optim.Muon, adjust_lr_fn="match_rms_adamw")
    torch.testing.assert_close(trained(Muon, dtype=dtype), expected, atol=5e-3, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(64, 256), (256, 64), (64, 64)])
@pytest.mark.parametrize("rank", [3, 64])
def test_muon_gives_plain_newton_schulz_even_if_the_gradient_is_ill_conditioned(device, shape, rank):
    torch.manual_seed(0)
    gradient = (torch.randn(shape[0], rank) * torch.logspace(0, -4, rank)) @ torch.randn(rank, shape[1])
    x = gradient.double() / gradient.norm()
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x

    matrix = torch.nn.Parameter(torch.zeros(shape, device=device))
    matrix.grad = gradient.to(device)
    Muon([{"params": [matrix]}], lr=1 / (0.2 * max(shape) ** 0.5), weight_decay=0).step()
    assert (matrix.cpu() + x).norm() / x.norm() < 2e-4
