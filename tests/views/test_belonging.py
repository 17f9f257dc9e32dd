"""A view takes the truth of its own episodes and rewards, and no other. Scoring remembers its weights for that."""

import copy
import dataclasses
import json
import pickle

import pytest

import agentrl_wb as wb
from agentrl_wb.analysis.truth import TrueCredit
from agentrl_wb.core.shaping import recorded_weights
from agentrl_wb.views.belonging import check_truth

ENV = wb.envs.KeyDoor(2, 1)
COST = 0.05 * wb.rewards.step_cost()
NEVER = wb.turn_reward(lambda turn, episode: 0.0, name="$never")


@pytest.fixture(scope="module")
def plain():
    return wb.rollout(wb.Random(), ENV, 2, 4)


def truth_of(rollouts, **options):
    return wb.true_credit(wb.Random(), ENV, rollouts, **options)


def reloaded(rollouts, folder, with_weights=True):
    path = folder / "rollouts.jsonl"
    rollouts.save(path)
    if not with_weights:
        lines = [json.loads(line) for line in path.read_text().splitlines()]
        path.write_text("\n".join(json.dumps({k: v for k, v in line.items() if k != "weights"}) for line in lines))
    return wb.Rollouts.load(path)


def test_the_truth_that_belongs_is_accepted(plain, tmp_path):
    shaped = plain.score(COST, env_weight=2)
    copies = [copy.deepcopy(shaped), shaped.visible(), reloaded(shaped, tmp_path), reloaded(shaped, tmp_path, False)]
    for given in (plain, shaped):
        truth = truth_of(given, rewards=[COST], env_weight=2)
        for rollouts in (shaped, *copies):
            wb.views.credit(rollouts, truth=truth)
            wb.views.credit(rollouts, truth=pickle.loads(pickle.dumps(truth)))
    assert check_truth(truth_of(plain), plain.score(0 * COST)) is None


def test_the_truth_of_other_rewards_is_refused(plain, tmp_path):
    doubled = wb.turn_reward(lambda turn, episode: -2.0, name="step_cost")
    cases = [
        (plain.score(COST), truth_of(plain)),
        (plain.score(COST), truth_of(plain.score(COST))),
        (plain, truth_of(plain, rewards=[COST])),
        (plain.score(env_weight=2), truth_of(plain)),
        (plain.score(1e-6 * COST), truth_of(plain)),
        (plain.score(NEVER), truth_of(plain)),
        (plain.score(0.05 * doubled), truth_of(plain, rewards=[COST])),
        (reloaded(plain.score(2 * COST), tmp_path, with_weights=False), truth_of(plain, rewards=[COST])),
    ]
    for rollouts, truth in cases:
        with pytest.raises(wb.UsageError, match=r"This truth is for .* rewards= and env_weight="):
            wb.views.credit(rollouts, truth=truth)


def test_the_truth_of_other_episodes_is_refused_even_in_the_same_shape(plain):
    truth = truth_of(plain)
    with pytest.raises(wb.UsageError, match="episode 0 of group 0 differs in its task"):
        check_truth(truth, plain[::-1])
    edited = copy.deepcopy(plain)
    edited[1].episodes[2].turns[0].action = "sing"
    with pytest.raises(wb.UsageError, match="episode 2 of group 1 differs in its actions"):
        check_truth(truth, edited)
    for other in (truth_of(plain[:1]), plain, truth.advantages):
        with pytest.raises(wb.UsageError, match="these same rollouts"):
            check_truth(other, plain)


def test_a_truth_built_by_hand_is_drawn(plain):
    fields = json.loads(json.dumps(dataclasses.asdict(truth_of(plain))))
    assert "Truth for this task" in wb.views.credit(plain.score(COST), truth=TrueCredit(**fields)).html()


def test_scoring_remembers_its_weights(plain, tmp_path):
    shaped = plain.score(COST, wb.Linear(1.0, 0.0, steps=4) * NEVER, env_weight=0.3, step=1)
    kept = [shaped[1:], shaped.filter(lambda episode: True), shaped.visible(), reloaded(shaped, tmp_path)]
    for rollouts in (shaped, *kept, pickle.loads(pickle.dumps(shaped))):
        assert recorded_weights(rollouts.episodes) == {"env": 0.3, "step_cost": 0.05, "$never": 0.75}
    old = reloaded(shaped, tmp_path, with_weights=False)
    assert old == shaped
    assert recorded_weights(old.episodes) == {"env": 0.3, "step_cost": None, "$never": None}
    assert recorded_weights(plain.score(COST).episodes + plain.score(2 * COST).episodes)["step_cost"] is None


def test_the_weights_change_no_format_and_no_setting_of_a_run(plain, tmp_path):
    from agentrl_wb.run_folder.fingerprint import Describer
    from agentrl_wb.run_folder.version_1 import Version1

    plain.save(tmp_path / "plain.jsonl")
    assert "weights" not in (tmp_path / "plain.jsonl").read_text()
    (episode,) = plain.score(COST).episodes[:1]
    without_weights = wb.Episode(**vars(episode))
    for describer in (Describer(), Version1()):
        assert describer(episode) == describer(without_weights)
        assert "weights" not in str(describer(episode))


@pytest.mark.parametrize("weights", ['{"env":"much"}', '{"env":NaN}', "3"])
def test_damaged_weights_are_reported(plain, tmp_path, weights):
    path = tmp_path / "rollouts.jsonl"
    plain.score(env_weight=2).save(path)
    path.write_text(path.read_text().replace('{"env":2.0}}\n', weights + "}\n"))
    with pytest.raises(wb.FormatError, match="line 2, is damaged"):
        wb.Rollouts.load(path)
