"""The reward lab shows the weights that were used, and counts what they lose."""

import dataclasses

import pytest
from reading_panels import grids, html_cells, press, words

import agentrl_wb as wb

COST = wb.rewards.step_cost()


@pytest.fixture(scope="module")
def courier():
    return wb.Rollouts.example("courier")


def yours(lab):
    return [[cell.value for cell in row] for row in list(grids(lab).values())[-1].cells]


def test_unscored_episodes_are_counted_as_lost(courier):
    def unscoring(count):
        def judge(batch):
            return [[None if g == 1 and e < count else 0.0 for e in range(8)] for g in range(len(batch))]

        return wb.batch_reward(judge)

    lab = wb.views.reward_lab(courier, [unscoring(4)]).set(page=1)
    assert [[cell.value for cell in row] for row in grids(lab)["GRPO, env alone"].cells] == courier.advantages("grpo")[
        1
    ]
    assert "Training loses 4 episodes: 4 not scored by judge." in words(lab)
    assert {(1, e) for e in range(4)} <= set(lab.reranked) and "(4 by being lost)" in words(lab)
    assert "With your weights, training leaves out (\u2013) episodes 0, 1, 2, 3 (not scored by judge)" in words(lab)
    assert "Training loses 4 episodes" in words(lab.set(judge=0))
    whole = words(wb.views.reward_lab(courier, [unscoring(7)]))
    assert "7 not scored by judge, 1 left with no other to compare with. That drops 1 whole group." in whole


def test_a_reward_that_abstains_loses_nothing_that_another_scores(courier):
    def sometimes(completions, **columns):
        return [None if index % 2 else 1.0 for index in range(len(completions))]

    rewards = [wb.rewards.from_trl(sometimes), 0.1 * COST]
    lab = wb.views.reward_lab(courier, rewards).set(step_cost=0)
    assert yours(lab) == courier.score(rewards[0], 0 * COST).advantages("grpo")[0] and "loses" not in words(lab)
    assert "Training loses 16 episodes" in words(wb.views.reward_lab(courier, rewards[:1]))


def test_scored_rollouts_start_at_their_weights(courier, tmp_path):
    scored = courier.score(0.05 * COST, env_weight=2)
    scored.save(tmp_path / "scored.jsonl")
    for rollouts in (scored, scored[1], wb.Rollouts.load(tmp_path / "scored.jsonl")):
        lab = wb.views.reward_lab(rollouts)
        assert (lab["env"], lab["step_cost"]) == (2, 0.05) and "2 env + 0.05 step_cost" in lab.html()
        assert "factor" not in words(lab)


def test_a_runs_episodes_keep_their_weights(tmp_path):
    small = {"tasks_per_step": 1, "group_size": 2, "eval_tasks": 0, "dir": tmp_path / "run"}
    fading = wb.Linear(0.05, 0.0, steps=2) * COST
    run = wb.Trainer(wb.pocket(), wb.probes.Noise(), rewards=[fading], env_weight=3, **small).fit(2)
    assert "3 env + 0.025 step_cost" in words(wb.views.reward_lab(run.rollouts(2)))


def test_an_unknown_weight_is_called_a_factor(courier):
    scored = courier.score(0.05 * COST)
    forgotten = wb.Rollouts(wb.Group([dataclasses.replace(episode) for episode in group.episodes]) for group in scored)
    lab = wb.views.reward_lab(forgotten, credit="drgrpo").set(step_cost=2)
    assert "step_cost, so its number is a factor on the recorded values" in words(lab)
    assert yours(lab) == courier.score(0.1 * COST).advantages("drgrpo")[0]
    assert "its values are lost" in words(wb.views.reward_lab(courier.score(0 * COST)))


def test_replaced_rewards_and_schedules_are_named(courier):
    lab = wb.views.reward_lab(courier.score(0.05 * COST), [wb.Linear(0.2, 0.0, steps=5) * wb.rewards.length_cost()])
    assert "were scored with 1 env + 0.05 step_cost. The rewards that you passed replace that." in words(lab)
    assert lab["length_cost"] == 0.2 and "length_cost is a schedule" in words(lab)


@pytest.mark.parametrize("weight", [0.005, 0.015, 2, -300, 0.1234567])
def test_any_weight_can_be_typed(courier, weight):
    lab = wb.views.reward_lab(courier, [0.1 * COST], credit="drgrpo")
    page = lab.widget()
    page._answer(page, {"sets": {"step_cost": weight}}, [])
    assert f"1 env + {weight} step_cost" in page.html and f'type="number" value="{weight}"' in page.html
    assert yours(lab) == courier.score(weight * COST).advantages("drgrpo")[0]


@pytest.mark.parametrize("weight", [1e308, float("nan"), "much"])
def test_a_refused_weight_leaves_the_lab_as_it_was(courier, weight):
    lab = wb.views.reward_lab(courier, [0.1 * COST])
    before = lab.html()
    with pytest.raises(wb.UsageError, match=r"smaller weights|finite number"):
        lab.set(env=3, step_cost=weight)
    assert lab.html() == before


@pytest.mark.parametrize("names", [["page"], ["turn"], ["task", "search"], ["episode", "view_episode", "self"]])
def test_a_reward_may_be_named_like_a_control(courier, names):
    rewards = [wb.turn_reward(lambda turn, episode: -1.0, name=name) for name in names]
    lab = wb.views.reward_lab(courier, rewards, credit="drgrpo").set(**dict.fromkeys(names, 0.25))
    press(lab, "Next page")
    lab.set(**grids(lab)["Actions"].cells[2][1].sets)
    assert "Group 1, episode 2" in words(lab) and [lab[name] for name in names] == [0.25] * len(names)
    assert yours(lab) == courier.score(*(0.25 * reward for reward in rewards)).advantages("drgrpo")[1]


def test_a_button_jumps_to_the_next_page_that_changed():
    even = {"episodes": [{"turns": [{}]}, {"turns": [{}]}]}
    uneven = {"episodes": [{"turns": [{}]}, {"turns": [{}, {}]}]}
    lab = wb.views.reward_lab(wb.Rollouts.from_dict({"groups": [even, even, uneven, even, uneven]}), [COST])
    assert "Pages with changes: 24" in words(lab)
    assert [press(lab, label)["page"] for label in ("Next change", "Next change", "Previous change")] == [2, 4, 2]
    assert html_cells(lab, "GRPO, your weights") == [["+0.71"], ["-0.71", "-0.71"]]


def test_a_reward_is_computed_once_unless_it_reads_the_others(courier):
    asked = []
    judge = wb.rewards.Judge(wb.Scripted(lambda messages, choices: asked.append(1) or (choices or ["1"])[0]), "Good?")
    lab = wb.views.reward_lab(courier[:1], [COST, judge])
    count = len(asked)
    assert "each move" not in words(lab.set(env=2, step_cost=0.3)) and len(asked) == count > 0

    half = wb.episode_reward(lambda episode: episode.reward / 2, name="half")
    lab = wb.views.reward_lab(courier, [COST, half], credit="drgrpo").set(env=2, step_cost=0.3, page=1)
    assert yours(lab) == courier.score(0.3 * COST, half, env_weight=2).advantages("drgrpo")[1]
    assert "each move scores all episodes again" in words(lab)


def test_looking_leaves_a_reward_as_it_was(courier):
    class Novelty:
        seen = 0

        def score(self, episode):
            self.seen += 1
            return 1 / self.seen

        def state_dict(self):
            return {"seen": self.seen}

        def load_state_dict(self, state):
            self.seen = state["seen"]

    novelty = Novelty()
    assert wb.views.reward_lab(courier, [wb.episode_reward(novelty.score)]).reranked
    assert novelty.seen == 0
