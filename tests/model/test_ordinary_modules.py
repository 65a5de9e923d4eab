"""What works with any `nn.Module` works with ours: hooks, second gradients, compiling, copying."""

import copy
import pickle
from collections import defaultdict

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from newaconf.inference import Recognizer
from newaconf.model import TransducerConfig, load_model, pad, padding_mask, use_precision
from newaconf.model.cpu_kernels import SubsamplingConv2d
from newaconf.model.fused_attention import fused_attention
from newaconf.text import TextConfig
from tests.helpers import RATE, bursts, tiny_model
from tests.w2v_berts import tiny_w2v_bert

AUDIO, LENGTHS = pad([torch.from_numpy(bursts(3000)), torch.from_numpy(bursts(2000, 1))], torch.device("cpu"))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """With 128 channels, the subsampler takes the CPU's own kernels."""
    released = load_model(tiny_w2v_bert(tmp_path_factory.mktemp("released")))
    relative = tiny_model(layers=1, subsampling_channels=128)
    return {
        "relative": relative,
        "rotary": tiny_model(layers=1, subsampling_channels=128, positions="rotary"),
        "w2v-bert": released.adapted(relative.tokenizer, TextConfig(), ["ctc"], TransducerConfig()),
    }


@pytest.fixture(params=["relative", "rotary", "w2v-bert"])
def family(request):
    return request.param


@pytest.fixture(params=["training", "evaluation"])
def model(request, models, family):
    return copy.deepcopy(models[family]).train(request.param == "training")


def loss_of(model, encode=None):
    encoded = (model if encode is None else encode)(AUDIO, LENGTHS)
    return (
        model.log_probs(encoded.frames)[~padding_mask(encoded.lengths, encoded.frames.shape[1])].sin().sum()
    )


def gradient(loss, model, **options):
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, [*model.parameters()], **options)])


def assert_near(found, expected, share=1e-4):
    assert (found - expected).norm() < share * expected.norm()


def callable_modules(model):
    return {name: each for name, each in model.named_modules() if not isinstance(each, nn.ModuleList)}


@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
def test_hooks_see_each_module_once_and_what_they_keep_stays(model):
    expected = gradient(loss_of(model), model)
    outputs, grads = defaultdict(list), defaultdict(list)

    def keep(name):
        def hook(_, __, output):
            output = output if isinstance(output, torch.Tensor) else output[0]
            outputs[name].append((output, output.clone()))

        return hook

    for name, module in callable_modules(model).items():
        module.register_forward_hook(keep(name))
        module.register_full_backward_hook(lambda _, __, grad, name=name: grads[name].append(grad[0]))
    with use_precision("fp32"):
        assert_near(gradient(loss_of(model), model), expected)

    for name, module in callable_modules(model).items():
        assert len(outputs[name]) == 1 or isinstance(module, nn.Dropout), name
        assert outputs[name], name
        assert all(torch.equal(*pair) for pair in outputs[name]), name
        if name != "frontend":
            assert [each.shape for each in grads[name][::-1]] == [each.shape for each, _ in outputs[name]], (
                name
            )
        if name.endswith("attention.dropout"):
            weights = outputs[name][0][0]
            torch.testing.assert_close(weights.sum(-1), torch.ones(weights.shape[:-1]))
        elif not name.endswith("position"):
            assert len(outputs[name][0][0]) == len(AUDIO), name


def test_a_backward_hook_alone_sees_the_whole_batch(models):
    model, shapes = copy.deepcopy(models["rotary"]), []
    model.encoder.subsampler.stages[1].register_full_backward_hook(lambda _, __, g: shapes.append(g[0].shape))
    loss_of(model).backward()
    assert shapes == [(2, 128, 5, 20)]


def test_a_hook_sees_a_padded_batch_in_a_model_that_would_pack_its_clips():
    asr, shapes = Recognizer(tiny_model(layers=1, width=192), "cpu"), []
    asr.model.encoder.layers[0].attention.key.register_forward_hook(lambda _, __, y: shapes.append(y.shape))
    asr.transcribe([bursts(RATE), bursts(RATE, 1)], RATE)
    assert [(clips, width) for clips, _, width in shapes] == [(2, 192)]


@torch.no_grad()
def test_a_hook_changes_nothing_in_a_w2v_bert_that_takes_each_clip_alone(models):
    model, shapes = copy.deepcopy(models["w2v-bert"]).eval(), []
    with use_precision("int8"):
        expected = model(AUDIO, LENGTHS).frames
        model.encoder.layers[0].attention.key.register_forward_hook(lambda _, __, y: shapes.append(y.shape))
        assert torch.equal(model(AUDIO, LENGTHS).frames, expected)
    assert shapes == [(1, 8, 32), (1, 5, 32)]


def test_second_gradients_equal_plain_torchs_and_finite_differences(model, monkeypatch):
    weights = nn.utils.parameters_to_vector(model.parameters()).detach()
    direction = torch.randn(len(weights), generator=torch.Generator().manual_seed(0))
    # A step in the subsampler would cross the kinks of its ReLUs.
    is_smooth = torch.cat([torch.full([w.numel()], "stages" not in n) for n, w in model.named_parameters()])

    def hessian_times(vector):
        return gradient(gradient(loss_of(model), model, create_graph=True) @ vector, model)

    found, found_smooth = hessian_times(direction), hessian_times(direction * is_smooth)
    with monkeypatch.context() as patch, sdpa_kernel(SDPBackend.MATH):
        patch.setattr(SubsamplingConv2d, "forward", nn.Conv2d.forward)
        patch.setattr("newaconf.model.fused_attention.is_eager", lambda: False)
        assert_near(found, hessian_times(direction))

    def gradient_at(step):
        nn.utils.vector_to_parameters(weights + step * direction * is_smooth, model.parameters())
        return gradient(loss_of(model), model)

    assert_near(found_smooth, (gradient_at(1e-4) - gradient_at(-1e-4)) / 2e-4, share=0.01)


def test_our_own_gradients_pass_gradgradcheck():
    torch.manual_seed(0)
    query, key, value = (torch.randn(1, 2, 3, 4, dtype=torch.float64, requires_grad=True) for _ in range(3))
    for mask_of in (
        lambda _: None,
        lambda _: torch.tensor([[True, True, False]]),
        lambda query: query[..., :3],
    ):

        def attend(query, key, value, mask_of=mask_of):
            return fused_attention(query, key, value, mask_of(query))

        assert torch.autograd.gradgradcheck(attend, (query, key, value))
        first = [
            torch.autograd.grad(attend(query, key, value).sin().sum(), query, create_graph=keeps)
            for keeps in (True, False)
        ]
        torch.testing.assert_close(*first)
    conv, x = SubsamplingConv2d(128, 2).double(), torch.randn(1, 128, 3, 4).double().requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x, *_: conv(x), (x, *conv.parameters()), fast_mode=True)


def test_a_second_gradient_under_autocast_is_near_the_exact_one(models):
    model = copy.deepcopy(models["rotary"])

    def penalty_gradient(enabled):
        with torch.autocast("cpu", torch.bfloat16, enabled):
            loss = loss_of(model)
        return gradient(gradient(loss, model, create_graph=True).square().sum(), model)

    assert_near(penalty_gradient(True), penalty_gradient(False), share=0.2)


def test_torch_func_gives_the_same_gradient(models, family):
    model = copy.deepcopy(models[family]).eval()
    weights = {name: each for name, each in model.named_parameters() if not name.startswith("ctc_head")}

    def loss(weights):
        return torch.func.functional_call(model, weights, (AUDIO, LENGTHS)).frames[0].sin().sum()

    expected = torch.autograd.grad(loss(weights), [*weights.values()])
    found = torch.func.grad(loss)(weights).values()
    assert_near(*(torch.cat([each.flatten() for each in grads]) for grads in (found, expected)))


def test_a_compiled_model_transcribes_as_one_graph(models):
    torch.compiler.reset()
    model, graphs = copy.deepcopy(models["rotary"]), []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    found, expected = (Recognizer(each, "cpu").transcribe(bursts(RATE), RATE) for each in (compiled, model))
    assert (found.text, len(graphs)) == (expected.text, 1)


@pytest.mark.slow
def test_a_compiled_model_gives_the_same_loss_and_gradient(model):
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True)
    with torch.set_grad_enabled(model.training), use_precision("fp32"):
        found, expected = loss_of(model, compiled), loss_of(model)
    assert_near(found, expected)
    if model.training:
        assert_near(gradient(found, model), gradient(expected, model))


def test_a_model_that_has_run_can_be_copied_and_pickled(models, family):
    asr = Recognizer(models[family], "cpu")
    expected = asr.log_probs(bursts(RATE), RATE)
    for twin in (copy.deepcopy(asr), pickle.loads(pickle.dumps(asr))):
        assert torch.equal(twin.log_probs(bursts(RATE), RATE), expected)
        assert twin.model.tokenizer.encode("कख") == asr.model.tokenizer.encode("कख")
