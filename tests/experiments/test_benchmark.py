import hashlib
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from newaconf.audio import Clip
from newaconf.data import record_clips
from newaconf.decode import Transcript
from newaconf.experiments import benchmark
from newaconf.experiments.benchmark import System, run_benchmark
from newaconf.experiments.leaderboard import rank_systems
from newaconf.scoring import UtteranceErrors
from tests.helpers import read_jsonl, snapshot, write_jsonl

REFERENCES = {"a": ["क ख।", "ग म"], "b": ["कि खि गि मि"]}
HYPOTHESES = {
    "exact": ["क ख।", "ग म", "कि खि गि मि"],
    "plain": ["क ख", "ग म", "कि खि गि मि"],
    "poor": ["क", "ग म म", "का खि गि मि"],
}


@pytest.fixture
def bench(cli, tmp_path, monkeypatch):
    """Runs the command on two sources, with models that say what `HYPOTHESES` lists."""
    for source, texts in REFERENCES.items():
        (tmp_path / source).mkdir()
        for number, text in enumerate(texts):
            (tmp_path / source / f"{number}.wav").write_bytes(text.encode())
        rows = [{"audio_filepath": f"{number}.wav", "text": text} for number, text in enumerate(texts)]
        write_jsonl(tmp_path / source / "test.jsonl", rows)
    loads = []

    def load(name, language, device, precision="reference"):
        loads.append(f"{name} in {language}" if language else name)
        if name == "huge":
            raise RuntimeError("CUDA out of memory.\nDetails")
        transcripts = [Transcript(text) for text in HYPOTHESES.get(name, HYPOTHESES["exact"])]
        if name == "deaf":
            transcripts[1] = Transcript("", "too long")
        if name == "fickle":
            transcripts[2] = Transcript("क" * len(loads))
        if name == "slow":
            (tmp_path / "b/0.wav").write_bytes(b"recorded again meanwhile")
        model = SimpleNamespace(fingerprint=lambda: "weights", default_head="ctc", trained_on={})
        if name == "leaky":
            model.trained_on = record_clips([Clip(tmp_path / "a/1.wav")], {})
        return SimpleNamespace(model=model, transcribe=lambda *_, **__: transcripts)

    def run(*systems, options=(), root=tmp_path, sources="ab"):
        manifests = [root / source / "test.jsonl" for source in sources]
        chosen = [f"--system={system}" for system in systems]
        return cli("benchmark", *manifests, *chosen, "--out", run.out, *options)

    monkeypatch.setattr(benchmark, "load", load)
    run.out, run.loads = tmp_path / "out", loads
    run.results = lambda: json.loads((run.out / "benchmark.json").read_bytes())
    return run


def test_ranks_metrics_and_sources_by_hand(bench):
    outcome = bench("poor,language=ne,name=poor", "plain", "exact")
    ranked = bench.results()["ranked"]
    assert (outcome.status, outcome.out) == (0, (bench.out / "benchmark.md").read_text("utf-8"))
    assert bench.loads == ["poor in ne", "poor in ne", "plain", "plain", "exact", "exact"]
    assert [(each["rank"], each["name"]) for each in ranked] == [(1, "plain"), (1, "exact"), (3, "poor")]
    counts = {name: (rate["errors"], rate["length"]) for name, rate in ranked[2]["metrics"].items()}
    assert counts == {"pi_wer": (3, 8), "pi_cer": (5, 17), "wer": (3, 8), "cer": (6, 18)}
    by_source = {name: rates["pi_wer"]["percent"] for name, rates in ranked[2]["sources"].items()}
    assert by_source == {"a/test": 50, "b/test": 25}
    assert "| 3 | poor | 37.5000 (25.00 to 50.00) |" in outcome.out

    tie, gap, _ = (pair["gaps"]["pi_wer"] for pair in bench.results()["comparisons"])
    assert (tie["percent"], tie["interval"], tie["p"]) == (0, [0, 0], 1)
    assert (gap["percent"], gap["p"]) == (37.5, pytest.approx(2 / 8, abs=0.02))
    assert gap["p_holm"] == pytest.approx(3 * gap["p"], abs=1e-5)


def test_the_prediction_hash_is_kritis(bench, tmp_path):
    row = {"audio_filepath": "0.wav", "text": 'कि "खि"', "sample_id": "x7", "source_id": "openslr54"}
    write_jsonl(tmp_path / "b/test.jsonl", [row])
    bench("plain")
    expected = (
        '{"sample_id":"a/test:1","source_id":"a/test","reference":"क ख।","hypothesis":"क ख",'
        '"error_type":""}\n'
        '{"sample_id":"a/test:2","source_id":"a/test","reference":"ग म","hypothesis":"ग म","error_type":""}\n'
        '{"sample_id":"x7","source_id":"openslr54","reference":"कि \\"खि\\"","hypothesis":"कि खि गि मि",'
        '"error_type":""}\n'
    ).encode()
    runs = bench.results()["ranked"][0]["runs"]
    assert [run["sha256"] for run in runs] == [hashlib.sha256(expected).hexdigest()] * 2
    assert [(bench.out / run["predictions"]).read_bytes() for run in runs] == [expected] * 2
    frozen = (bench.out / "view.jsonl").read_bytes()
    assert bench.results()["view"]["sha256"] == hashlib.sha256(frozen).hexdigest()


@pytest.mark.parametrize("seed", range(10))
def test_a_rank_is_one_more_than_the_number_of_better_systems(seed):
    # These rates are equal to any number of decimals that a table would show.
    errors = (10**8 + np.random.default_rng(seed).integers(0, 4, 7)).tolist()
    systems = {
        str(n): {"pi_wer": UtteranceErrors(np.array([each]), np.array([10**9]))}
        for n, each in enumerate(errors)
    }
    ranked = rank_systems(systems, dict.fromkeys(systems, ()), ["source"])
    assert [errors[int(system.name)] for system in ranked] == sorted(errors)
    assert [system.rank for system in ranked] == [sorted(errors).index(each) + 1 for each in sorted(errors)]


def test_faulty_systems_cost_the_others_nothing(bench):
    assert bench("deaf", "huge", "fickle", "leaky", "poor").status == 3
    assert [(each["rank"], each["name"]) for each in bench.results()["ranked"]] == [(1, "poor")]
    assert {each["name"]: each["reason"] for each in bench.results()["not_ranked"]} == {
        "deaf": "1 of 3 clips failed, the first being a/test:2 (too long).",
        "huge": "Run 1 stopped: CUDA out of memory.",
        "fickle": "The two runs differ on 1 of 3 clips, the first being b/test:1.",
        "leaky": "Run 1 stopped: the model was trained on 1 of 3 clips, the first being a/test:2.",
    }


def test_python_takes_strings_and_returns_the_leaderboard(bench, tmp_path):
    manifests = [str(tmp_path / source / "test.jsonl") for source in REFERENCES]
    board = run_benchmark(manifests, [System.parse("poor")], str(bench.out))
    assert board.ranked[0].metrics["pi_wer"].percent == 37.5
    assert bench("poor").out == board.to_markdown()


def test_running_again_changes_nothing_or_needs_overwrite(bench, tmp_path):
    bench("poor")
    before = snapshot(bench.out)
    for source in REFERENCES:
        shutil.copytree(tmp_path / source, tmp_path / "moved" / source)
    assert bench("poor", root=tmp_path / "moved").status == 0
    refused = bench("poor", "exact")
    assert (refused.status, "--overwrite" in refused.err, "exact" in bench.loads) == (1, True, False)
    assert snapshot(bench.out) == before
    assert bench("poor", "exact", options=["--overwrite"]).status == 0
    assert len(bench.results()["ranked"]) == 2


def test_a_model_that_was_retrained_in_place_is_refused_before_it_runs(bench):
    bench("poor")
    results = bench.results()
    results["ranked"][0]["runs"][0]["weights_sha256"] = "another"
    (bench.out / "benchmark.json").write_text(json.dumps(results))
    refused = bench("poor")
    assert (refused.status, "--overwrite" in refused.err, "run 1 of 2" in refused.err) == (1, True, False)


@pytest.mark.parametrize("change", ["audio", "text", "order", "fewer"])
def test_a_changed_view_is_refused_even_with_overwrite(bench, tmp_path, change):
    bench("poor")
    before = snapshot(bench.out)
    if change == "audio":
        (tmp_path / "b/0.wav").write_bytes(b"other")
    if change == "text":
        write_jsonl(tmp_path / "b/test.jsonl", [{"audio_filepath": "0.wav", "text": "क"}])
    outcome = bench("poor", options=["--overwrite"], sources={"order": "ba", "fewer": "a"}.get(change, "ab"))
    assert (outcome.status, "changed since it was frozen" in outcome.err) == (1, True)
    assert snapshot(bench.out) == before


def test_a_view_that_changes_during_the_runs_is_refused(bench):
    assert "view.jsonl:3: the test view has changed" in bench("slow").err
    assert not (bench.out / "benchmark.json").exists()


@pytest.mark.parametrize(
    ("systems", "sources", "message"),
    [
        (["poor,hed=ctc"], "ab", "Did you mean 'head'?"),
        (["poor,beam=wide"], "ab", "whole number"),
        (["poor,lm_weight=1"], "ab", "Add lm=FILE"),
        (["poor,head=ctc,head=rnnt"], "ab", "given twice"),
        (["poor", "exact,name=poor"], "ab", "Two systems are called 'poor'"),
        (["poor"], "aa", "share an id"),
        (["poor"], "ac", "Cannot read"),
    ],
)
def test_mistakes_stop_it_before_any_work(bench, systems, sources, message):
    outcome = bench(*systems, sources=sources)
    assert (outcome.status, message in outcome.err, bench.out.exists()) == (1, True, False)


def test_missing_audio_is_named_before_any_work(bench, tmp_path):
    (tmp_path / "a/1.wav").unlink()
    assert ("test.jsonl:2: cannot read" in bench("poor").err, bench.loads) == (True, [])


def test_a_system_is_parsed():
    parsed = System.parse("lr=1,2/model,name=क, fused,lm=a.arpa,beam=8,lm-weight=0.5")
    assert parsed == System("क, fused", "lr=1,2/model", lm="a.arpa", beam=8, lm_weight=0.5)


def test_names_stay_text(bench):
    assert r"| 1 | ../&lt;b&gt;\|\* |" in bench("poor,name=../<b>|*").out
    assert [path.parent.name for path in bench.out.parent.rglob("*.run1.jsonl")] == ["predictions"]


def test_real_checkpoints_give_what_transcribe_and_score_give(cli, shared, tmp_path):
    folder = shared / "data/slr43"
    rows = read_jsonl(folder / "test.jsonl")[:2]
    rows = [row | {"audio_filepath": str(folder / row["audio_filepath"])} for row in rows]
    manifest = write_jsonl(tmp_path / "test.jsonl", rows)
    lm, indic = tmp_path / "lm.arpa", tmp_path / "model"
    assert (
        cli("convert", shared / "checkpoints/indicconformer/small.nemo", indic, "--language=ne").status == 0
    )
    assert cli("lm", manifest, "-o", lm, "--order", 2).status == 0
    choices = {
        "ctc": {"head": "ctc"},
        "fused": {"head": "rnnt", "lm": lm, "beam": 2},
    }
    systems = [
        f"--system={indic},name={name}," + ",".join(f"{key}={value}" for key, value in chosen.items())
        for name, chosen in choices.items()
    ]
    assert (
        cli("benchmark", manifest, *systems, "--system", tmp_path / "absent", "--out", tmp_path).status == 3
    )

    results = json.loads((tmp_path / "benchmark.json").read_bytes())
    assert (len(results["ranked"]), "does not exist" in results["not_ranked"][0]["reason"]) == (2, True)
    for system in results["ranked"]:
        output = tmp_path / f"{system['name']}.jsonl"
        options = [f"--{key}={value}" for key, value in choices[system["name"]].items()]
        cli("transcribe", indic, manifest, "-o", output, *options)
        predictions = read_jsonl(tmp_path / system["runs"][0]["predictions"])
        assert [row["hypothesis"] for row in predictions] == [row["pred_text"] for row in read_jsonl(output)]
        scores = json.loads(cli("score", output, "--json").out)
        assert all(rate["percent"] == scores[name] for name, rate in system["metrics"].items())
