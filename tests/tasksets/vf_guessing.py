"""A verifiers taskset with no end, whose environment plays the user for up to three turns."""

from itertools import count

import verifiers.v1 as vf

__all__ = ["Guesses", "Guessing"]


class GuessData(vf.TaskData):
    secret: int


class Guess(vf.Task[GuessData]):
    pass


class Guesses(vf.Taskset[Guess]):
    INFINITE = True

    def load(self):
        return (Guess(GuessData(name=f"round {number}", secret=number % 3)) for number in count())


class Guessing(vf.SingleAgentEnv):
    async def run(self, task, agents):
        message = "Guess my number."
        async with agents.agent.interaction(task) as talk:
            for _ in range(3):
                reply = (await talk.turn(message)).last_reply
                if reply == str(task.data.secret):
                    break
                message = "Try again."
        talk.trace.record_reward("found", reply == str(task.data.secret))
        talk.trace.record_reward("length", len(reply), weight=1 / 64)
