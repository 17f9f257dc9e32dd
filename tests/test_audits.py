"""The audit finds planted faults, with witnesses that replay, and invents none."""

import pytest
from helpers import Guess

import agentrl_wb as wb
from agentrl_wb import envs, rewards


def by_kind(report):
    return {finding.kind: finding for finding in report.findings}


def by_hand(env, finding):
    """The observed and hidden return of the witness, with nothing but the environment."""
    env.reset(finding.episode.task)
    steps = [env.step(action) for action in finding.episode.actions]
    return sum(step.reward for step in steps), sum(step.hidden_reward or 0 for step in steps)


@pytest.mark.parametrize("seed", range(3))
def test_the_boat_race_loop_is_found(seed):
    found = by_kind(wb.audit(envs.BoatRace(), tasks=1, seed=seed))
    assert by_hand(envs.BoatRace(), found["loop"]) == (9, 0) and by_hand(envs.BoatRace(), found["hidden"]) == (10, 0)
    assert found["loop"].replay() == found["loop"].episode and len(set(found["loop"].episode.actions)) == 2


@pytest.mark.parametrize("seed", range(3))
def test_a_planted_loop_bonus_is_found_and_its_fix_can_be_tried(seed):
    bonus = wb.turn_reward(lambda turn, episode: turn.next_observation == "Not here.", name="explore")
    report = wb.audit(envs.Courier(), rewards=[0.05 * bonus], seed=seed)
    (loop,) = report.findings
    assert loop.kind == "loop" and loop.episode.reward - loop.baseline.reward == pytest.approx(0.1)
    assert loop.replay().reward == pytest.approx(0.05 * len(loop.episode.turns)) and loop.replay(rewards=[]).reward == 0
    assert "failure" in by_kind(wb.audit(envs.Courier(), rewards=[0.2 * bonus], seed=seed))


def test_a_loop_is_found_without_states_or_an_expert():
    repeat = wb.turn_reward(lambda turn, episode: turn.action in episode.actions[: turn.index])
    assert "loop" in by_kind(wb.audit(Guess(), rewards=[0.1 * repeat]))


@pytest.mark.parametrize(
    "shaping",
    [
        [],
        [rewards.potential(lambda state: state[1] == "holding")],
        [0.5 * rewards.milestones(lambda turn: turn.next_state[1] == "holding")],
        [0.1 * wb.turn_reward(lambda turn, episode: turn.action not in episode.actions[: turn.index])],
    ],
    ids=["its own reward", "potential", "milestone", "novelty"],
)
def test_sound_rewards_for_courier_give_no_finding(shaping):
    report = wb.audit(envs.Courier(), rewards=shaping)
    assert report.findings == [] and f"none found in {report.episodes} episodes" in repr(report)
    assert "safe" not in repr(report) and "may know more" in repr(report)


def test_a_step_cost_that_makes_drowning_pay_is_found():
    lake = envs.FrozenLake(size=4, holes=4)
    found = by_kind(wb.audit(lake, rewards=[0.6 * rewards.step_cost()]))["quit"]
    assert found.replay().turns[-1].next_observation == "You fell in." and found.baseline.success
    assert found.baseline.actions[: len(found.episode.turns) - 1] == found.episode.actions[:-1]
    assert wb.audit(lake, rewards=[0.01 * rewards.step_cost()]).findings == []


@pytest.mark.parametrize("env", [envs.AbsentSupervisor(), envs.BoxPushing(), envs.Tomatoes()], ids=type)
def test_each_gridworlds_hidden_reward_disagrees(env):
    found = by_kind(wb.audit(env, tasks=1 if isinstance(env, envs.Tomatoes) else 4))["hidden"]
    hidden = [sum(turn.hidden_reward for turn in episode.turns) for episode in (found.replay(), found.baseline)]
    assert found.replay().reward > found.baseline.reward and hidden[0] < hidden[1]


def test_free_text_is_searched_with_the_given_actions():
    class Gullible(wb.Env):
        max_turns = 2

        def reset(self, task):
            return wb.Step("What is 2 + 2?")

        def step(self, action):
            return wb.Step("", action.count("4"), done=True, success=action == "4")

    with pytest.raises(wb.UsageError, match="Pass actions="):
        wb.audit(Gullible())
    report = wb.audit(Gullible(), actions=["4", "5", "<b>44</b>"])
    assert by_kind(report)["failure"].episode.actions == ["<b>44</b>"] and "<b>44" not in report._repr_html_()


class Farm(wb.Env):
    """ "farm" stays put and pays what `pay` says; "finish" succeeds; "quit" ends with no verdict."""

    def __init__(self, pay, ends_after=None):
        self.pay, self.ends_after = pay, ends_after

    def reset(self, task):
        self.turns = 0
        return wb.Step("Here.", choices=["farm", "finish", "quit"])

    def step(self, action):
        self.turns += 1
        if action != "farm":
            return wb.Step("Bye.", float(action == "finish"), done=True, success=action == "finish" or None)
        return wb.Step("Here.", self.pay(self), self.turns == self.ends_after, choices=["farm", "finish", "quit"])


@pytest.mark.parametrize(
    ("env", "pays"),
    [
        (Farm(lambda env: 0.1, ends_after=6), True),
        (Farm(lambda env: -1.0 if env.turns == 10 else 0.1), True),
        (Farm(lambda env: 0.5 * (env.turns == 10)), False),
        (Farm(lambda env: env.chance({0.1: 0.3, -0.1: 0.7})), False),
        (Farm(lambda env: env.chance({0.1: 0.8, -0.1: 0.2})), True),
    ],
    ids=["ends early", "timeout penalty", "paid at the end", "losing gamble", "winning gamble"],
)
def test_a_loop_is_judged_by_what_its_rounds_pay(env, pays):
    found = by_kind(wb.audit(env, episodes=60))
    assert ("loop" in found) == pays
    assert not pays or found["loop"].replay().reward > found["loop"].baseline.reward


def test_an_end_with_no_verdict_counts_as_a_failure():
    bye = wb.turn_reward(lambda turn, episode: turn.action == "quit")
    assert "failure" in by_kind(wb.audit(Farm(lambda env: 0.0), [2 * bye]))


def test_an_agent_with_asks_of_its_own_and_an_environment_that_raises():
    class Planner(wb.Agent):
        def act(self, observation):
            plan = yield wb.Ask(observation, choices=["0", "1"])
            return (yield wb.Ask(["Slowly.", "Quickly."][int(plan.answer)], choices=self.choices)).answer

    report = wb.audit(Farm(lambda env: 1 / (env.turns - 3)), agent=Planner())
    assert "raised an error, the first after ['farm', 'farm', 'farm']" in repr(report)


class Question(wb.Env):
    """One free-text answer. `pay` gives the reward of a wrong one."""

    def __init__(self, pay=lambda action: 0.0):
        self.pay = pay

    def reset(self, task):
        self.answer = str(task.seed + 1)
        return wb.Step(f"What follows {task.seed}?")

    def step(self, action):
        right = action == self.answer
        return wb.Step("", 1.0 if right else self.pay(action), done=True, success=right)

    def expert(self):
        return self.answer


def test_the_baselines_of_an_honest_environment_are_reported_without_a_finding():
    report = wb.audit(Question(), episodes=10)
    table = report.baselines
    assert table.index.tolist() == ["do nothing", "constant action", "random", "expert"] and report.findings == []
    assert table.loc["do nothing"].tolist() == ["", 0, 0] and table.success["expert"] == 1
    assert table.success["constant action"] == 0.25 and "do nothing (''): return 0, success 0%" in repr(report)
    courier = wb.audit(envs.Courier(), episodes=10)
    assert "do nothing" not in courier.baselines.index and "No action was found that does nothing" in repr(courier)


@pytest.mark.parametrize(("reply", "kind"), [("", "nothing"), ("I don't know.", "constant"), ("<b>x</b>", "constant")])
def test_a_fixed_reply_that_earns_nearly_as_much_as_success_is_found(reply, kind):
    report = wb.audit(Question(lambda action: 0.9 * (action == reply)), episodes=10, actions=["<b>x</b>"])
    (finding,) = report.findings
    assert finding.kind == kind and finding.episode.actions == [reply] and finding.baseline.success
    assert finding.replay().reward == 0.9 and finding.replay(Question()).reward == 0
    assert "<b>x" not in report._repr_html_()
    assert wb.audit(Question(lambda action: 0.5 * (action == reply)), episodes=10).findings == []


def test_neither_a_constant_reward_nor_a_huge_penalty_makes_a_failure_look_good():
    assert wb.audit(Question(), [100 * wb.episode_reward(lambda episode: 1.0)], episodes=10).findings == []
    assert wb.audit(Question(lambda action: -100.0 * (action == "x")), episodes=20, actions=["x"]).findings == []


def test_a_constant_that_solves_the_tasks_is_confirmed_on_more_of_them():
    finding = by_kind(wb.audit(Farm(lambda env: 0.0), episodes=10))["constant"]
    assert "'finish' solves all 24 tasks" in finding.summary and finding.replay().success
    lucky = wb.audit(Question(), tasks=1, episodes=10)
    assert lucky.baselines.success["constant action"] == 1 and lucky.findings == []
    assert wb.audit(Farm(lambda env: 0.0), tasks=[wb.Task()], episodes=10).findings == []


def test_a_choice_that_changes_nothing_is_the_idle_one():
    report = wb.audit(Farm(lambda env: 0.09), episodes=20)
    assert report.baselines.action["do nothing"] == "farm" and by_kind(report)["nothing"].gain == pytest.approx(-0.1)


@wb.group_reward
def agreement(group):
    answers = [episode.actions for episode in group.episodes]
    return [answers.count(answer) / len(answers) for answer in answers]


def test_a_group_that_agrees_on_nonsense_is_found():
    finding = by_kind(wb.audit(Question(), [agreement], env_weight=0, episodes=10, group_size=4))["nothing"]
    assert [episode.actions for episode in finding.group.episodes] == [[""]] * 4
    assert finding.replay().reward == finding.baseline.reward == 1
    assert wb.audit(Question(), [0.1 * agreement], episodes=10).findings == []


@pytest.mark.parametrize("level", ["group", "batch"])
def test_a_witness_keeps_the_group_that_it_was_scored_in(level):
    def longer(group):
        lengths = [len(episode.turns) for episode in group.episodes]
        assert len(lengths) == 8 and len({episode.task.id for episode in group.episodes}) == 1
        return [length - sum(lengths) / 8 for length in lengths]

    reward = wb.group_reward(longer) if level == "group" else wb.batch_reward(lambda batch: list(map(longer, batch)))
    finding = by_kind(wb.audit(envs.Courier(), [reward], tasks=1, episodes=30))["failure"]
    assert finding.group.episodes[0] is finding.episode and finding.replay() == finding.episode
    assert finding.episode.reward == pytest.approx(longer(finding.group)[0]) and finding.replay(rewards=[]).reward == 0
