"""The built-in agents, the tasks that need memory, and their views."""

import itertools

import pytest
from helpers import flat

import agentrl_wb as wb
from agentrl_wb.agents import Curator, Fold, Hints, MemoryEditor, Notes, Reason, Skills, Window
from agentrl_wb.core.reports import reported
from agentrl_wb.run_folder.fingerprint import describe

FACTS = wb.envs.ChangingFacts(people=1, values=2, stable=1)
SHORT = wb.Sampling(max_new_tokens=4)
FIRST = wb.Scripted(lambda messages, choices: choices[0] if choices else "noted")


def play(agent, model=FIRST, env=FACTS):
    return wb.rollout(model, env, 1, 1, agent=agent).episodes[0]


def prompt(call):
    return "\n".join(message["content"] for message in call.messages)


def saying(*replies):
    """Gives these replies to memory calls, and then skips."""
    left = itertools.chain(replies, itertools.repeat("skip"))
    return wb.Scripted(lambda messages, choices: choices[0] if choices else next(left))


def latest(messages, choices):
    """Answers with the last of the choices that its prompt states."""
    return max(choices, key="\n".join(message["content"] for message in messages).rfind)


@pytest.mark.parametrize(("agent", "low", "high"), [(None, 1, 1), (Window(0, keep_first=False), 0.2, 0.3)])
def test_changing_facts_cannot_be_solved_without_memory(agent, low, high):
    assert low <= wb.evaluate(wb.Scripted(latest), wb.envs.ChangingFacts(), 400, agent=agent).success <= high


@pytest.mark.parametrize("turns", [0, 1, 2])
def test_a_window_shows_its_turns_and_the_task(turns):
    episode = play(Window(turns), env=wb.envs.ChangingFacts())
    last = episode.calls[-1].messages
    assert [message["role"] for message in last] == ["system", *["user", "assistant"] * turns, "user"]
    assert last[1]["content"] == f"{episode.turns[0].observation}\n\n{episode.turns[-1 - turns].observation}"


def test_a_window_leaves_no_tool_result_without_its_call():
    def look(word: str) -> str:
        """Look a word up."""
        return "found"

    model = wb.Scripted(lambda messages, choices: '{"name": "look", "arguments": {"word": "x"}}')
    env, task = wb.ToolEnv([look], prompt="{question}"), wb.Task(data={"question": "Q", "answer": "A"})
    calls = wb.rollout(model, env, [task], 1, agent=Window(1)).episodes[0].calls
    assert [message["role"] for message in calls[-1].messages[-3:]] == ["user", "assistant", "tool"]


def test_all_layers_compose_around_an_agent_of_ones_own():
    class Mine(wb.Agent):
        shared = ("log",)

        def __init__(self):
            self.log = []

        def act(self, observation):
            self.log.append(observation)
            self.report(mine=True)
            return (yield from super().act(observation))

    (store := wb.stores.SkillStore()).add("Facts is what matters.")
    mine = Mine()
    layers = Notes() | Fold(500) | MemoryEditor(verbatim=True) | Skills(store, per="turn") | Reason()
    episode = play(mine | layers, wb.Scripted(lambda m, choices: "noted" if not choices else choices[-1]))
    last = episode.turns[-1]
    assert [call.name for call in last.calls] == ["memory", "memory", "reason", "act"] and len(mine.log) == 4
    for part in ("Advice:", "Memory:", "History:", "Notes:\nnoted"):
        assert part in prompt(last.calls[-2]) and part in prompt(last.calls[-1])
    assert not any("Advice:" in prompt(call) for call in last.calls[:2])
    assert set(reported(last, "memory")) == {"notes", "history", "memory", "skills for the turn"}
    assert reported(last, "mine") and last.info["memory"] == last_facts(episode) and type(layers.inner) is Skills


def last_facts(episode):
    return list({turn.observation.split()[0]: turn.observation for turn in episode.turns[:-1]}.values())


def test_each_layer_counts_as_a_setting():
    store = wb.stores.SkillStore()
    agents = [Window(1) | Reason(), Window(2) | Reason(), Reason(), Reason() | Window(1), Notes(), Notes(blank=True)]
    agents += [Skills(store), Skills(store, choose=lambda task, seen: []), Skills(wb.stores.SkillStore(capacity=2))]
    assert len({str(describe(agent)) for agent in agents}) == len(agents)


@pytest.mark.parametrize("make", [Notes, lambda **options: Fold(500, **options)])
def test_a_blank_memory_shows_the_actor_nothing(make):
    kept, blank = (play(make(blank=blank)).turns[-1] for blank in (False, True))
    assert blank.calls[-1].messages[-1]["content"] == blank.observation != kept.calls[-1].messages[-1]["content"]


AGENTS = {
    "notes": (Notes(), FACTS),
    "fold": (Fold(12, margin=1), FACTS),
    "editor": (MemoryEditor(verbatim=True), FACTS),
    "hints": (Hints(), wb.envs.RulePack(rules="AB")),
    "curator": (Curator(wb.Random()), FACTS),
}


@pytest.mark.parametrize("name", AGENTS)
def test_memory_calls_alone_train_the_policy(name, train):
    agent, env = AGENTS[name]
    trainer = train(env, agent=agent, sampling=SHORT, losses=[wb.losses.Clipped().only("memory")], group_size=8)
    row = (run := trainer.fit(1, progress=False)).metrics.iloc[-1]
    calls = [call for episode in run.rollouts().episodes for call in episode.calls if call.name == "memory"]
    assert row["grad_norm"] > 0 and row["logprob_gap/max"] < 1e-4
    assert row["tokens/trained"] == sum(logprob != 0 for call in calls for logprob in call.logprobs)


def test_true_credit_forks_an_agent_with_memory():
    env, agent = wb.envs.ChangingFacts(people=1, values=1, stable=1), MemoryEditor(capacity=1, verbatim=True)
    rollouts = wb.rollout(wb.Random(), env, 1, 2, agent=agent)
    truth = wb.true_credit(wb.Random(), env, rollouts, agent=agent)
    assert len(flat(truth.advantages)) == 6 and any(flat(truth.advantages))


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ("remember this", "is no operation"),
        ("", "was empty"),
        ("add", "should read 'add: text'"),
        ("add: fine\nupdate 2: x", "Entry 2 does not exist"),
        ("delete 0", "Entry 0 does not exist"),
        ("delete 1\nupdate 1: x", "Entry 1 is named twice"),
        ("delete " + "9" * 5000, "is no operation"),
        ("add: a\nadd: b", "holds only 2"),
    ],
    ids=lambda text: text[:20],
)
@pytest.mark.parametrize("retries", [0, 1])
def test_a_malformed_operation_gets_feedback_and_changes_nothing(reply, reason, retries):
    episode = play(MemoryEditor(capacity=2, retries=retries), saying("add: kept", reply))
    third = [call for call in episode.calls if call.name == "memory"][2]
    assert reason in prompt(third) and (third in episode.turns[1].calls) == bool(retries)
    assert [edit["text"] for edit in reported(episode.turns[-1], "edits")] == ["kept"]
    assert "changed nothing" not in prompt(episode.turns[-1].calls[0])


def test_edits_reach_the_store_from_the_best_episode_only(train):
    store = wb.stores.MemoryStore()
    first, second = store.add("it is one"), store.add("it is two")
    agent = MemoryEditor(store, model=saying("update 1: it is new\ndelete 2\nadd: more"))
    rollouts = wb.Rollouts([wb.Group([play(agent), play(agent)])])
    assert "two" not in prompt(rollouts.episodes[0].calls[-1]) and "two" in prompt(rollouts.episodes[1].calls[-1])
    wanted = wb.rewards.memory_delta(lambda episode: ["it is new", "delete it is two"])
    scored = rollouts.score(wanted, env_weight=0)
    assert [episode.reward for episode in scored.episodes] == [2 * 2 / 5, 0]
    agent.save(scored)
    assert [(e.id, e.text) for e in store] == [(first, "it is new"), (3, "more")] and store[second].status == "retired"

    agent = MemoryEditor(store, verbatim=True, k=0)
    run = train(FACTS, agent=agent, transforms=[agent.save], rewards=[wb.rewards.memory_delta()]).fit(2, progress=False)
    assert len(run.store()) > 2 and store.history(4)[0].call.logprobs
    assert run.metrics["reward/memory_delta"].between(0, 1).all()


@pytest.mark.parametrize("folds", [True, False])
def test_folding_keeps_within_a_budget_of_real_tokens(folds, policy):
    def tidy(messages, choices):
        return "gist" if not choices else [choices[0], *(c for c in choices if folds and "fold 1 " in c)][-1]

    model = wb.Scripted(tidy)
    env, agent = wb.envs.ChangingFacts(), Fold(lambda step: 60, margin=0.5, policy=policy)
    (episode,) = wb.rollout(model, env, 1, 1, agent=agent, rewards=[wb.rewards.over_budget()]).episodes
    for turn in episode.turns:
        shown = (reported(turn, "memory")["history"], turn.observation)
        assert sum(len(policy.codec.tokenizer.encode(text, add_special_tokens=False)) for text in shown) <= 60
    assert any(turn.rewards["over_budget"] for turn in episode.turns) != folds
    assert ("gist" in prompt(episode.calls[-1])) == folds


def test_a_hint_carries_a_rule_that_flips_and_returns():
    def solver(messages, choices):
        text = messages[-1]["content"]
        if choices:
            return next((choice for choice in choices if choice in text), choices[0])
        tried = text.partition("> ")[2].partition("\n")[0]
        return tried if "Reward: 1" in text else "Put it on the shelf." if "desk" in tried else "Put it on the desk."

    env = wb.envs.RulePack(wb.envs.Sorting(kinds=1, places=2, items=1), rules="AABBAA")
    episodes = wb.rollout(wb.Scripted(solver), env, 20, 1, agent=Hints()).episodes
    assert {tuple(turn.reward for turn in episode.turns) for episode in episodes} == {
        (first, 1, 0, 1, 0, 1) for first in (0, 1)
    }


def test_per_position_credit_trains_hints_apart_from_their_tasks(train):
    options = {"agent": Hints(), "rewards": [0.1 * wb.rewards.memory_cost()], "sampling": SHORT}
    run = train(wb.envs.RulePack(rules="AA"), credit=wb.credit.PerPosition(), **options).fit(1, progress=False)
    group = run.rollouts()[:1]
    found = group.advantages(wb.credit.PerPosition(balance=False), per="call")[0]
    pairs = [
        (values[turn.index], turn.calls[0].rewards["memory_cost"])
        for episode, values in zip(group.episodes, found, strict=True)
        for turn in episode.turns
        if len(turn.calls) == 2
    ]
    mean_cost = sum(cost for _, cost in pairs) / len(pairs)
    assert [hint for (hint, _), _ in pairs] == pytest.approx([(act + cost - mean_cost) / 2 for (_, act), cost in pairs])
    assert run.metrics["grad_norm"].iloc[-1] > 0


def test_shuffled_skills_are_as_many_and_repeatable():
    store = wb.stores.SkillStore()
    for number in range(20):
        store.add(f"number {number}" if number else "where it goes")
    agent, env = Skills(store, per="turn", shuffled=True), wb.envs.Sorting()
    first, again = (wb.evaluate(wb.Expert(), env, 5, agent=agent).rollouts for _ in range(2))
    shown = [store.retrieved([turn]) for episode in first.episodes for turn in episode.turns]
    assert first == again and set(map(len, shown)) == {1} and len(set(flat(shown))) > 5


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Window(-1), "turns must be"),
        (lambda: Curator("gpt"), "Expected a model"),
        (lambda: Skills("skills.db"), "store must be"),
        (lambda: Fold(0), "budget must be"),
        (lambda: "agent" | Reason(), "Join an agent and layers"),
        (lambda: MemoryEditor().save(wb.Rollouts()), "no store"),
        (lambda: wb.views.memory(wb.Rollouts.example()), "report no memory"),
        (lambda: wb.envs.RulePack(rules=""), "rules such as"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(wb.UsageError, match=message):
        make()
