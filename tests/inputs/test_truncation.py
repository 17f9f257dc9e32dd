"""A limit inside a wrapped environment is recorded as a truncation."""

import pytest
from helpers import Chat

import agentrl_wb as wb


@pytest.mark.parametrize("workers", [0, 1])
def test_gymnasiums_time_limit_truncates_and_its_rules_do_not(workers):
    pytest.importorskip("gymnasium")
    for steps, status in ((3, "truncated"), (40, "done")):  # a pole that is always pushed left falls in about ten
        env = wb.envs.Gym("CartPole-v1", options={"max_episode_steps": steps})
        (episode,) = wb.rollout(wb.Scripted(lambda *_: "0"), env, 1, 1, workers=workers).episodes
        assert episode.status == status and episode.valid
        assert (len(episode.turns) == steps) == (status == "truncated")


def test_an_end_at_the_very_limit_is_no_truncation():
    pytest.importorskip("gymnasium")
    options = {"desc": ["SG"], "is_slippery": False, "max_episode_steps": 1}
    env = wb.envs.Gym("FrozenLake-v1", won=lambda reward, game: reward > 0, options=options)
    (episode,) = wb.rollout(wb.Scripted(lambda *_: "2"), env, 1, 1).episodes
    assert (episode.status, episode.success) == ("done", True)


def test_a_rule_pack_whose_last_task_runs_out_of_turns_is_truncated():
    (episode,) = wb.rollout(wb.Scripted(lambda *_: "hi"), wb.envs.RulePack(Chat(2), "AB"), 1, 1).episodes
    assert (episode.status, len(episode.turns)) == ("truncated", 4)


def test_a_framework_that_gives_up_on_its_turns_is_truncated():
    class MaxTurnsExceeded(Exception):
        """Named as in openai-agents."""

    def solve(task, client):
        client.chat.completions.create(model="policy", messages=[{"role": "user", "content": "Hi."}])
        raise MaxTurnsExceeded

    (episode,) = wb.rollout(wb.Scripted(lambda *_: "hi"), wb.ClientEnv(solve), 1, 1).episodes
    assert (episode.status, episode.success, episode.valid) == ("truncated", False, True)


@pytest.mark.real
def test_textarenas_turn_limit_truncates():
    env = wb.envs.TextArena("TowerOfHanoi-v0", options={"max_turns": 2})
    moves = iter(["A B", "B A"] * 10)
    (episode,) = wb.rollout(wb.Scripted(lambda *_: next(moves)), env, 1, 1).episodes
    assert episode.status == "truncated" and "turn limit" in episode.turns[-1].next_observation.lower()
