"""`wb.branch(action=)`: the agent takes the forced action for its own, and the branch is an ordinary episode."""

import random
from dataclasses import replace

import pytest

import agentrl_wb as wb
from agentrl_wb.agents import Notes, Reason, ReasonIfUnsure, Rewind, Seats, Skills, Window


class Echo(wb.Env):
    """Draws through `chance`, and from a generator of its own."""

    max_turns = 3

    def reset(self, task):
        self.generator = random.Random(task.seed)
        return wb.Step("Say something.")

    def step(self, action):
        return wb.Step(f"{len(action)} letters, {self.chance({'x': 0.5, 'y': 0.5})} {self.generator.random()}")


class Plain(wb.Env):
    max_turns = 3

    def reset(self, task):
        self.turn = 0
        return wb.Step("Turn 0.")

    def step(self, action):
        self.turn += 1
        return wb.Step(f"Turn {self.turn}, after {len(action)} letters.")


class Speaker(wb.Scripted):
    """Its thoughts and notes quote the prompt. It says `actions` in turn, and then "right"."""

    def __init__(self, *actions):
        self.actions = iter(actions)

    def reply(self, request):
        text = f"About {request.ask.messages[-1]['content']!r}"
        if request.ask.name in ("act", "move"):
            text = next(self.actions, "right")
        return request.answered("speaker", text, token_ids=[1], logprobs=[-1.0], entropies=[0.1])


class Mover(wb.Agent):
    def act(self, observation):
        self.history.append({"role": "user", "content": observation})
        call = yield wb.Ask(self.history, name="move")
        self.history.append({"role": "assistant", "content": call.text})
        return call.answer


def skilled():
    store = wb.stores.SkillStore()
    store.add("At each turn, say something.")
    return Skills(store)


def played(policy, env, agent=None):
    return wb.rollout(policy, env, 1, 1, agent=agent).episodes[0]


def exchanges(episode):
    return [(call.messages, call.text) for call in episode.calls]


AGENTS = [None, Window(1), Reason(), Notes(), Notes() | Reason(), ReasonIfUnsure(), Seats(), Mover(), skilled]


@pytest.mark.parametrize("agent", AGENTS)
def test_a_branch_is_the_episode_in_which_the_model_had_said_the_action(agent):
    agent = agent() if agent is skilled else agent
    said = played(Speaker("right", "يسار"), Plain(), agent)
    (branch,) = wb.branch(
        Speaker(), Plain(), played(Speaker(), Plain(), agent), 1, 1, agent=agent, action="يسار"
    ).episodes
    assert branch.actions == ["right", "يسار", "right"]
    assert exchanges(branch) == exchanges(said)
    assert [{call.trainable for call in turn.calls} for turn in branch.turns] == [{False}, {False}, {True}]
    forced = branch.turns[1].calls[-1]
    assert (forced.model, forced.token_ids, forced.logprobs, forced.entropies) == ("forced", [], [], [])


def test_only_the_recorded_action_keeps_the_recorded_reasoning():
    policy = wb.Scripted(lambda messages, choices: "<think>Right is best.</think>right")
    episode = played(policy, Plain())
    remembered = {}
    for action in ("right", "left", "<think>Try left.</think>left"):
        (branch,) = wb.branch(policy, Plain(), episode, 0, 1, action=action).episodes
        remembered[branch.turns[1].calls[0].messages[1]["content"]] = (branch.actions[0], branch.turns[0].reasoning)
    assert remembered == {
        "<think>Right is best.</think>right": ("right", "Right is best."),
        "left": ("left", ""),
        "<think>Try left.</think>left": ("left", "Try left."),
    }


def test_actions_share_their_luck_but_not_the_ids_of_their_calls():
    episode = played(Speaker(), Echo())
    up, on = (wb.branch(Speaker(), Echo(), episode, 1, 4, action=action).episodes for action in ("up", "on"))
    lucks = [[branch.turns[1].next_observation for branch in branches] for branches in (up, on)]
    assert lucks[0] == lucks[1] and len(set(lucks[0])) == 4
    ids = [call.id for branch in up + on for call in branch.calls]
    assert len(set(ids)) == len(ids)


@pytest.mark.parametrize("turn", [0, 1, 2])
@pytest.mark.parametrize("action", [None, "on"])
def test_a_saved_forced_branch_can_be_branched_again(tmp_path, turn, action):
    wb.branch(Speaker(), Echo(), played(Speaker(), Echo()), 1, 1, action="left").save(tmp_path / "forced.jsonl")
    (parent,) = wb.Rollouts.load(tmp_path / "forced.jsonl").episodes
    (child,) = wb.branch(Speaker(), Echo(), parent, turn, 1, action=action).episodes
    (grandchild,) = wb.branch(Speaker(), Echo(), child, 2, 1).episodes
    assert not parent.turns[1].calls[0].trainable
    assert exchanges(child)[:turn] == exchanges(parent)[:turn]
    assert exchanges(grandchild)[:2] == exchanges(child)[:2]


@pytest.mark.parametrize("objects_to", ["right", "left"])
def test_a_critic_does_not_undo_a_forced_action(objects_to):
    agent = Rewind(lambda action, step: "No." if action == objects_to else None)
    episode = played(Speaker(), Plain(), agent)
    assert wb.branch(Speaker(), Plain(), episode, 1, 1, agent=agent, action="left").episodes[0].actions[1] == "left"


def test_an_agent_that_parses_its_reply_needs_a_whole_one():
    class Parsing(wb.Agent):
        def act(self, observation):
            return (yield wb.Ask(observation)).answer.partition("Action: ")[2]

    policy = wb.Scripted(lambda messages, choices: "Action: right")
    episode = played(policy, Plain(), Parsing())
    assert (
        wb.branch(policy, Plain(), episode, 0, 1, agent=Parsing(), action="Action: up").episodes[0].actions[0] == "up"
    )
    with pytest.raises(wb.UsageError, match="The recorded reply is 'Action: right'"):
        wb.branch(policy, Plain(), episode, 0, agent=Parsing(), action="up")


def test_an_action_can_take_the_place_of_a_reply_that_was_cut():
    episode = played(Speaker(), Plain())
    cut = replace(episode.turns[1].calls[0], text="rig", answer="rig", finish_reason="length")
    failed = replace(
        episode, status="error", turns=[episode.turns[0], replace(episode.turns[1], action="", calls=[cut])]
    )
    assert wb.branch(Speaker(), Plain(), failed, 1, 1, action="up").episodes[0].actions == ["right", "up", "right"]


@pytest.mark.parametrize(
    ("turn", "action", "message"),
    [(0, "9", "not among the choices of turn 0. Choose from: '1', '2', '3'"), (0, 2, "must be text"), (1, "2", "ends")],
)
def test_an_action_that_cannot_be_taken_is_refused(turn, action, message):
    env = wb.envs.GuessNumber(high=3)
    episode = wb.rollout(wb.Random(), env, 1).filter(lambda episode: len(episode.turns) == 1).episodes[0]
    with pytest.raises(wb.UsageError, match=message):
        wb.branch(wb.Random(), env, episode, turn, action=action)
