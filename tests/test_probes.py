"""The probes are ordinary environments, and their exact answers are those of real episodes."""

from collections import Counter
from statistics import fmean, stdev

import pytest

import agentrl_wb as wb
from agentrl_wb.probes import PROBES
from agentrl_wb.probes.probe import objective
from agentrl_wb.train.unsaved import UnsavedTrainer

SIZES = ["pocket", "small", "large"]


@pytest.fixture(scope="module")
def pocket():
    return wb.pocket()


@pytest.fixture(scope="module")
def leaning(pocket):
    """The pocket model with uneven odds that depend on the prompt."""
    from agentrl_wb.models.weights.adapters import randomise

    policy = pocket.trainable()
    randomise(policy.model, 0.05)
    return policy


def test_the_catalog_lists_twelve_probes():
    catalog = wb.probes.catalog()
    names = "delay noise novel patience needle mixed lure recall rules team proxy search".split()
    assert list(catalog.index) == names
    assert (catalog.budget > 0).all() and (catalog.hard_because != "").all()


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", PROBES)
def test_the_expert_succeeds_and_no_task_is_in_two_splits(name, size):
    probe = wb.probes.make(name, seed=3, size=size)
    episodes = wb.rollout(wb.Expert(), probe, probe.held_out()[:6], group_size=1).episodes
    assert all(episode.success for episode in episodes)
    assert not {task.id for task in probe.tasks("train")[:200]} & {task.id for task in probe.held_out()}


@pytest.mark.parametrize("name", PROBES)
def test_a_probe_conforms(name):
    assert wb.check_env(wb.probes.make(name), tasks=2)


@pytest.mark.parametrize("name", PROBES)
def test_the_anchors_are_what_random_play_and_the_expert_earn(name):
    probe = wb.probes.make(name, seed=1)
    for player, anchor in zip((wb.Random(), wb.Expert()), probe.anchors(), strict=True):
        played = wb.rollout(player, probe, probe.held_out(), group_size=4)
        values = [objective(episode) for episode in played.episodes]
        assert fmean(values) == pytest.approx(anchor, abs=4 * stdev(values) / len(values) ** 0.5 + 0.02)


@pytest.mark.parametrize("name", [name for name in PROBES if name != "novel"])
def test_the_exact_answers_use_the_prompts_that_the_agent_really_sends(name):
    probe = wb.probes.make(name, seed=2)
    for env in [probe, *([] if name == "patience" else [wb.probes.ceiling(probe).get("env", probe)])]:
        played = wb.rollout(wb.Random(), env, tasks=4, group_size=3)
        graph = env.graph([group.task for group in played])
        expected = [(ask.name, ask.messages, ask.choices) for state in graph.states for ask in env.asks(state)]
        for episode in played.episodes:
            assert all((call.name, call.messages, call.choices) in expected for call in episode.calls)


@pytest.mark.parametrize("name", ["patience", "needle", "lure", "recall", "rules", "proxy", "search", "team"])
def test_exact_credit_equals_that_of_the_listed_game_tree(leaning, name):
    probe = wb.probes.make(name)
    if name == "search":
        probe.max_turns = 2
    played = wb.rollout(leaning, probe, tasks=1, group_size=4)
    truth = wb.true_credit(leaning, probe, played)
    (credit,) = probe.exact_credit(leaning, played, wb.Sampling())
    assert truth.exact
    assert credit == [pytest.approx(row, abs=1e-5) for row in truth.advantages[0]]


def test_exact_credit_on_delay_counts_the_turns_that_are_left(leaning):
    probe = wb.probes.make("delay")
    probe.rule = dict(list(probe.rule.items())[:2])
    probe.rooms = 2
    probe.spare_turns = (1,)
    played = wb.rollout(leaning, probe, tasks=1, group_size=6)
    truth = wb.true_credit(leaning, probe, played)
    (credit,) = probe.exact_credit(leaning, played, wb.Sampling())
    assert truth.exact
    assert credit == [pytest.approx(row, abs=1e-5) for row in truth.advantages[0]]


@pytest.mark.parametrize("size", SIZES)
def test_the_seed_draws_a_rule_with_no_favourite_door(size):
    for name in PROBES:
        rules = [wb.probes.make(name, seed=seed, size=size).rule for seed in (0, 0, 1)]
        assert rules[0] == rules[1] != rules[2]
        assert len(set(Counter(rules[0].values()).values())) == 1


def test_an_action_that_is_not_on_offer_loses_the_turn():
    nonsense = wb.Scripted(lambda messages, choices: "up the chimney")
    for name in PROBES:
        (episode,) = wb.rollout(nonsense, wb.probes.make(name), tasks=1, group_size=1).episodes
        assert (episode.status, episode.reward, episode.success) == ("truncated", 0, False)


@pytest.mark.parametrize(("keywords", "message"), [({"size": "huge"}, "size"), ({"seed": -1}, "seed")])
def test_bad_settings_are_refused(keywords, message):
    with pytest.raises(wb.UsageError, match=message):
        wb.probes.make("delay", **keywords)
    with pytest.raises(wb.UsageError, match="delay"):
        wb.probes.make("dealy")


@pytest.mark.parametrize("name", ["needle", "mixed"])
def test_a_ceiling_arm_finds_more_successes_to_train_on(pocket, name):
    probe = wb.probes.make(name)

    def signal(**keywords):
        trainer = UnsavedTrainer(pocket, probe, lr=0.0, eval_tasks=0, **keywords)
        return fmean(row["signal"] for row in trainer.steps(6) if row["step"])

    assert signal(**wb.probes.ceiling(probe)) > signal() + 0.2


@pytest.mark.parametrize(("credit", "learns"), [("grpo", True), ("negated", False)])
def test_the_trainer_teaches_the_pocket_model_a_hidden_rule(pocket, credit, learns):
    @wb.estimator
    def negated(group):
        mean = fmean(episode.reward for episode in group.episodes)
        return [[mean - episode.reward] * len(episode.turns) for episode in group.episodes]

    probe = wb.probes.make("needle")
    probe.rooms = probe.max_turns = 1
    estimator = negated if credit == "negated" else credit
    trainer = UnsavedTrainer(pocket, probe, credit=estimator, lr=2e-3, tasks_per_step=8, eval_tasks=0)
    list(trainer.steps(25))
    value = probe.exact_value(trainer.policy)
    assert value > 0.5 if learns else value < 0.25


def test_a_run_on_a_probe_resumes_and_knows_its_rule(pocket, tmp_path):
    def trainer(seed):
        return wb.Trainer(pocket, wb.probes.make("delay", seed=seed), tasks_per_step=1, eval_tasks=2, dir=tmp_path)

    trainer(0).fit(1, progress=False)
    assert trainer(0).fit(2, progress=False).step == 2
    with pytest.raises(wb.UsageError, match="other settings"):
        trainer(1)


def test_novel_shows_no_state_and_rarely_repeats_itself():
    (group,) = wb.rollout(wb.Random(), wb.probes.make("novel"), [wb.Task(seed=1)])
    turns = [turn for episode in group.episodes for turn in episode.turns[1:]]
    assert {turn.state for turn in turns} == {None}
    assert len({turn.observation for turn in turns}) > 0.95 * len(turns)
