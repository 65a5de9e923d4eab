import shutil

import nbclient
import nbformat
import pytest
from huggingface_hub import ModelCard

from newaconf.scoring import score
from tests.helpers import ROOT, snapshot


@pytest.fixture(scope="module")
def demo(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    return folder, run("newari", "--demo", "true", cwd=folder)


def test_the_demo_learns_sentences_that_it_did_not_train_on(demo):
    folder, done = demo
    assert done.final_cer() < 30
    assert score(folder / "exp/demo/decode/model/ctc/test.jsonl").cer < 30
    assert "- 0.0% of the test sentences" in done.out
    assert "| pretrained, untouched | ctc | test |" in done.out
    assert sum(map(len, snapshot(ROOT / "recipes/newari/demo").values())) <= 3_000_000


def test_the_demos_model_stands_alone_and_its_card_has_the_recipes_scores(demo, cli, tmp_path):
    exp = demo[0] / "exp/demo"
    model, test = shutil.copytree(exp / "model", tmp_path / "model"), exp / "data/test.jsonl"
    metadata = ModelCard.load(model / "README.md").data
    assert (metadata.language, metadata.base_model) == (None, None)
    on_test = [each for each in metadata.eval_results if each.dataset_split == "test"]
    stated = {each.metric_name: each.metric_value for each in on_test}
    for system, method, options in [
        ("model", "greedy", ["--no-lm"]),
        ("fused", "with the language model", []),
    ]:
        decoded, again = exp / "decode" / system / "ctc/test.jsonl", tmp_path / f"{system}.jsonl"
        cli("transcribe", model, test, "-o", again, "--precision", "reference", *options)
        assert stated[f"WER (ctc, {method})"] == round(score(decoded).wer, 2) == round(score(again).wer, 2)


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_on_the_demo_and_draws(demo, path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    notebook = nbformat.read(path, 4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    working = demo[0] / "notebooks"
    working.mkdir(exist_ok=True)
    nbclient.execute(notebook, cwd=working, timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", ()) for output in outputs)
    assert not any("missing from font" in output.get("text", "") for output in outputs)
