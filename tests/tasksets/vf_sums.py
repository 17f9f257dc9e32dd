"""A verifiers taskset of one turn. A task's `fault` makes its scoring go wrong."""

import asyncio
import os
import sys
from typing import Literal

import verifiers.v1 as vf

__all__ = ["Sums"]

CONTACTS = []  # the hosts that the playing process has turned to, and the programs that it has started


def note_contact(event, arguments):
    if event == "socket.connect" and isinstance(arguments[1], tuple):
        CONTACTS.append(arguments[1][0])
    if event in ("socket.getaddrinfo", "subprocess.Popen"):
        CONTACTS.append(arguments[0])


if sys.argv == ["-c"]:
    sys.addaudithook(note_contact)


class SumData(vf.TaskData):
    answer: str
    fault: Literal["raises", "stalls", "exits"] | None = None


class Sum(vf.Task[SumData]):
    @vf.reward
    async def right(self, trace):
        if self.data.fault == "raises":
            raise KeyError("no such marking scheme")
        if self.data.fault == "stalls":
            await asyncio.sleep(60)
        if self.data.fault == "exits":
            os._exit(1)
        return vf.verify_boxed_math_answer(trace.last_reply, self.data.answer)

    @vf.reward(weight=1 / 64)
    async def length(self, trace):
        return len(trace.last_reply)

    @vf.metric
    async def process(self):
        keys = sum(value.startswith("wb-") for value in os.environ.values())
        return {"keys_in_variables": keys} | dict.fromkeys(map(str, CONTACTS), 1)


class SumsConfig(vf.TasksetConfig):
    first: int = 1000
    count: int = 20
    image: str | None = None


class Sums(vf.Taskset[Sum, SumsConfig]):
    def load(self):
        for number in range(self.config.first, self.config.first + self.config.count):
            data = SumData(
                prompt=f"{number} + 1", system_prompt="Add.", answer=str(number + 1), image=self.config.image
            )
            yield Sum(data, self.config.task)
