"""A rollouts file stores each prompt once, whatever the calls hold."""

import json
import random
from pathlib import Path

import numpy as np
import pytest

import agentrl_wb as wb


def with_calls(calls):
    return wb.Rollouts([wb.Group([wb.Episode(turns=[wb.Turn(calls=calls)])])])


def stored_calls(file):
    return json.loads(file.read_text().splitlines()[1])["episodes"][0]["turns"][0]["calls"]


def common_length(first, second):
    return max(length for length in range(len(first) + 1) if first[:length] == second[:length])


@pytest.mark.parametrize("seed", range(10))
def test_each_prompt_refers_to_the_best_of_the_first_and_the_last_four(seed, tmp_path):
    draw = random.Random(seed)
    prompts = [[0, 1]]
    for _ in range(60):
        start = draw.choice(prompts[-6:])[: draw.choice([None, draw.randrange(12)])]
        prompts.append(start + draw.choices(range(3), k=draw.randrange(5)))
    messages = [[{"role": "user", "content": str(token)} for token in prompt] for prompt in prompts]
    rollouts = with_calls([wb.Call(prompt_ids=p, messages=m) for p, m in zip(prompts, messages, strict=True)])
    rollouts.save(file := tmp_path / "r.jsonl")

    assert wb.Rollouts.load(file) == rollouts
    for index, call in list(enumerate(stored_calls(file)))[1:]:
        sources = {0, *range(index)[-4:]}
        length, source = max((common_length(prompts[index], prompts[source]), source) for source in sources)
        assert call["prompt_ids"] == [source, length, prompts[index][length:]]
        assert call["messages"] == [source, length, messages[index][length:]]


@pytest.mark.parametrize("make", [lambda: float("nan"), lambda: np.arange(3), lambda: (1, {2: b"x"})])
def test_messages_with_values_that_json_lacks_are_stored_once(make, tmp_path):
    calls = [wb.Call(messages=[{"role": "user", "content": "Hi", "extra": make()}]) for _ in range(2)]
    with_calls(calls).save(file := tmp_path / "r.jsonl")
    assert stored_calls(file)[1]["messages"] == [0, 1, []]
    np.testing.assert_equal(wb.Rollouts.load(file).episodes[0].calls[1].messages, calls[1].messages)


def test_each_loaded_call_has_lists_of_its_own(tmp_path):
    hello = [{"role": "user", "content": "Hi"}]
    with_calls([wb.Call(messages=hello, prompt_ids=[1])] * 2).save(file := tmp_path / "r.jsonl")
    first, second = wb.Rollouts.load(file).episodes[0].calls
    first.messages.clear()
    first.prompt_ids.append(2)
    assert (second.messages, second.prompt_ids) == (hello, [1])


def test_a_released_file_is_saved_again_byte_for_byte(tmp_path):
    (sample,) = Path(__file__).parent.glob("formats/study-v1/*/episodes/train-000001.jsonl")
    wb.Rollouts.load(sample).save(tmp_path / "r.jsonl")
    assert (tmp_path / "r.jsonl").read_bytes() == sample.read_bytes()
