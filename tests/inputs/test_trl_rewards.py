"""`from_trl`, with TRL's own reward functions."""

import functools
import json

import pytest
from trl import rewards as trl
from trl.rewards import accuracy_rewards

import agentrl_wb as wb
from agentrl_wb.rewards import from_trl

CHAT = [{"role": "system", "content": "Think first."}, {"role": "user", "content": "La moitié de 1 ?"}]
REPLIES = [r"<think>Half.</think>\boxed{0.5}", r"\boxed{\frac{1}{2}}", r"<think>\boxed{0.5}</think>\boxed{2}"]


def played(replies=REPLIES, env=None, group_size=3, **row):
    said = iter(replies)
    task = wb.Task(data={"prompt": CHAT} | row)
    return wb.rollout(wb.Scripted(lambda *_: next(said)), env or wb.ToolEnv([]), [task], group_size)


def scores(rollouts, *rewards):
    return [episode.reward if episode.valid else None for episode in rollouts.score(*rewards, env_weight=0).episodes]


@pytest.fixture
def grading_here(monkeypatch):
    """TRL would start a process of its own to grade in, and leave it running."""
    monkeypatch.setattr(accuracy_rewards._grader, "grade", accuracy_rewards._grade)


@pytest.mark.parametrize("prompt", [CHAT, "Half of 1?"])
def test_trls_functions_of_text(prompt, grading_here):
    rollouts = played(prompt=prompt, solution=r"$\frac{1}{2}$")
    assert scores(rollouts, from_trl(trl.think_format_reward)) == [1, 0, 1]
    assert scores(rollouts, 2 * from_trl(trl.reasoning_accuracy_reward)) == [2, 0, 0]
    assert scores(rollouts, from_trl(trl.accuracy_reward))[:2] == [1, 1]
    assert "gold_parsed" in rollouts.score(from_trl(trl.accuracy_reward)).episodes[0].turns[-1].info
    assert "gold_parsed" not in rollouts.episodes[0].turns[-1].info


def test_none_adds_nothing_unless_no_reward_scores(grading_here):
    rollouts = played(solution="unknown")
    assert scores(rollouts, from_trl(trl.accuracy_reward)) == [None] * 3
    assert scores(rollouts, from_trl(trl.accuracy_reward), from_trl(trl.think_format_reward)) == [1, 0, 1]
    silent = wb.episode_reward(lambda episode: None, name="silent")
    assert scores(rollouts, silent, from_trl(trl.think_format_reward)) == [None] * 3


def test_trls_functions_of_token_ids(grading_here):
    task = wb.Task(data={"prompt": CHAT, "solution": "$1$"})
    env = wb.ToolEnv([], max_turns=1)
    rollouts = wb.rollout(wb.pocket(), env, [task], 4, sampling=wb.Sampling(max_new_tokens=8))
    calls = [episode.calls[0] for episode in rollouts.episodes]
    keywords = {
        "completions": [[{"role": "assistant", "content": call.text}] for call in calls],
        "completion_ids": [call.token_ids for call in calls],
        "solution": ["$1$"] * 4,
    }
    made = [
        trl.get_soft_overlong_punishment(9, 9),
        trl.get_repetition_penalty_reward(1),
        trl.get_cosine_scaled_reward(9),
    ]
    for function in made:
        assert scores(rollouts, from_trl(function)) == function(**keywords)
        with pytest.raises(wb.UsageError, match="token ids"):
            played(solution="$1$").score(from_trl(function))


def test_what_a_function_is_given():
    def double(number: int) -> int:
        """Twice a number."""
        return 2 * number

    def spy(**keywords):
        given.update(keywords)
        return [0]

    given = {}
    call = {"name": "double", "arguments": {"number": 21}}
    rollouts = played([json.dumps(call), "42"], wb.ToolEnv([double]), group_size=1, level=3)
    rollouts.score(from_trl(spy))
    assert given["prompts"] == [CHAT] and given["level"] == [3]
    assert given["completions"][0] == [
        {"role": "assistant", "content": json.dumps(call), "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "content": "42", "name": "double"},
        {"role": "assistant", "content": "42"},
    ]
    played(["Oui."], group_size=1, prompt="Non ?").score(from_trl(spy))
    assert (given["prompts"], given["completions"]) == (["Non ?"], ["Oui."])


async def longer_than(completions, least, **kwargs):
    return [len(completion[0]["content"]) > least for completion in completions]


def test_an_async_partial():
    reward = from_trl(functools.partial(longer_than, least=20))
    assert reward.name == "longer_than" and scores(played(), reward) == [1, 0, 1]


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (longer_than, r"needs \['least'\]"),
        (functools.partial(longer_than, least=1), "conversational=True"),
        (lambda completions, **kwargs: [1.0], "a list of 3"),
        (lambda trainer_state, **kwargs: trainer_state.epoch, "trainer_state.epoch"),
        ("a/reward-model", "reward model"),
    ],
)
def test_refusals(function, advice):
    with pytest.raises(wb.UsageError, match=advice):
        played(prompt="Plain.").score(from_trl(function))


class Counting:
    def __init__(self):
        self.batches = 0

    def __call__(self, completions, trainer_state, log_metric, **kwargs):
        self.batches += 1
        log_metric("batches", self.batches)
        log_metric("progress", trainer_state.global_step / trainer_state.max_steps)
        return list(range(len(completions)))

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]


def test_a_run_resumes_and_notices_another_function(tmp_path):
    def trainer(ngram_size=2, own=lambda completions, **kwargs: [1] * len(completions)):
        functions = [trl.get_repetition_penalty_reward(ngram_size), Counting(), own]
        rewards = [from_trl(function, max_steps=4) for function in functions]
        sizes = {"tasks_per_step": 1, "group_size": 2, "sampling": wb.Sampling(max_new_tokens=4)}
        tasks = wb.load_tasks([{"prompt": CHAT}])
        return wb.Trainer(wb.pocket(), wb.ToolEnv([], max_turns=1), tasks=tasks, rewards=rewards, dir=tmp_path, **sizes)

    trainer().fit(1, progress=False)
    metrics = trainer().fit(2, progress=False).metrics
    assert list(metrics["trl/batches"]) == [1, 2] and list(metrics["trl/progress"]) == [0, 0.25]
    for change in ({"ngram_size": 3}, {"own": lambda completions, **kwargs: [2] * len(completions)}):
        with pytest.raises(wb.UsageError, match="other settings"):
            trainer(**change)
