"""The pocket model is small, needs no download, and can read its prompt."""

import json
import random
import runpy
import sys
from pathlib import Path

import pytest

import agentrl_wb as wb
from agentrl_wb.probes import PROBES
from agentrl_wb.run_folder.shipped import POCKET

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def pocket():
    return wb.pocket()


@pytest.fixture(scope="module")
def gate():
    path = list(sys.path)
    yield runpy.run_path(str(ROOT / "benchmarks" / "pocket.py"))
    sys.path[:] = path


def test_it_is_small_and_takes_the_fast_paths(pocket):
    assert pocket.model.num_parameters() < 1_000_000
    assert sum(file.stat().st_size for file in POCKET.iterdir()) < 4_000_000
    assert pocket.support.tree and pocket.support.fused


def test_its_weights_never_change(pocket):
    """Saved runs need these very weights. New ones get a new folder."""
    assert pocket.base.digest == "digest 0be53c1ed080"


@pytest.mark.parametrize(("skill", "least"), [("advice", 0.95), ("lookup", 0.9), ("copying", 0.8)])
def test_it_reads_unseen_combinations(pocket, gate, skill, least):
    rng = random.Random(1)
    questions = [gate[skill](rng) for _ in range(150)]
    assert gate["accuracy"](pocket, questions) >= least
    assert gate["accuracy"](pocket, questions, with_clue=False) < 0.4


def test_it_starts_every_probe_at_even_odds(pocket, gate):
    assert max(gate["largest_lean"](pocket, name) for name in PROBES) < 0.08


@pytest.mark.parametrize("text", ["north", " two  spaces ", "Größe 日本語 🙂", "a\tb\r\n\x00", "<|end|> <|user|>"])
def test_any_text_encodes_and_comes_back(pocket, text):
    (call,) = pocket.ask([text], choices=[text, "other"])
    call = pocket.encode(wb.Call(messages=call.messages, text=text, answer=text))
    *body, stop = call.token_ids
    assert pocket.codec.decode(body) == text
    assert stop in pocket.codec.stop_ids and stop not in body + call.prompt_ids


def test_the_pretraining_script_makes_the_shipped_tokenizer_and_lowers_the_loss(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "data" / "pretraining")
    script = runpy.run_path(str(ROOT / "data" / "pretraining" / "pretrain.py"))
    tokenizer = script["train_tokenizer"]()
    assert tokenizer.get_vocab() == json.loads((POCKET / "tokenizer.json").read_text("utf-8"))["model"]["vocab"]
    batch = next(script["batches"](tokenizer, script["Writer"](1)))

    def loss(steps):
        model = script["learn_to_read"](tokenizer, steps)
        script["learn_topics"](model, tokenizer, steps)
        trained = batch.targets != script["IGNORED"]
        return script["reply_loss"](model(batch.ids).logits[trained], batch.targets[trained], odds).item()

    odds = script["even_odds"](tokenizer)
    assert loss(3) < loss(1)


def test_a_run_opens_under_another_installation(pocket, tmp_path):
    run = wb.Trainer(pocket, wb.probes.make("rules"), lr=1e-2, eval_tasks=0, dir=tmp_path).fit(1, progress=False)
    version = run.policy().version
    header = tmp_path / "run.json"
    header.write_text(header.read_text().replace(str(POCKET.resolve().parents[2]), "/no/such/site-packages"))
    assert "/no/such" in header.read_text()
    assert wb.Run(tmp_path).policy().version == version
    resumed = wb.Trainer(pocket, wb.probes.make("rules"), lr=1e-2, eval_tasks=0, dir=tmp_path).fit(2, progress=False)
    assert resumed.step == 2
