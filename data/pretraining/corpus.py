"""Generated conversations that teach the pocket model to read its prompt.

Every word in them is drawn afresh, so they teach no link from a sign to a door, or from a thing to a place.
"""

import random
import string
import zlib
from dataclasses import dataclass

from words import ACTIONS, ANIMALS, COMMON, CONTENT, OPENERS, PLACES, QUALITIES, THINGS


def is_held_out(first: str, second: str) -> bool:
    """One pair of words in ten is never a fact, or a sign with its advice. The gate asks only about those."""
    return zlib.crc32(f"{first} {second}".encode()) % 10 == 0


@dataclass
class Message:
    """If the prompt does not decide a reply, it is `undecided`, and is trained towards even odds.

    Such a reply may still have a `topic`: the word of the prompt that a later lesson could depend on.
    """

    role: str
    content: str
    undecided: bool = False
    topic: str = ""


class Writer:
    """Writes conversations. As `level` rises from 0 to 1, they hold more facts, rarer words and more idle text."""

    def __init__(self, seed: int) -> None:
        self.rng = random.Random(seed)
        self.level = 1.0

    def conversation(self) -> list[Message]:
        skills = {self.lookup: 8, self.advice: 4, self.rules: 3, self.copying: 2, self.undecided: 4}
        (skill,) = self.rng.choices(list(skills), list(skills.values()))
        messages = skill()
        if messages[0].role != "system" and self.sometimes(0.5):
            messages.insert(0, Message("system", self.idle(self.rng.choice([1, 2, 3, 6]))))
        return messages

    def lookup(self) -> list[Message]:
        """Facts, in one message or several, and then questions about them."""
        count = self.rng.randint(2, 3 + round(3 * self.level))
        things = self.different(THINGS, count)
        places = {thing: self.partner(thing, PLACES) for thing in things}
        facts = [self.fact(thing, place) for thing, place in places.items()]
        questions = [(f"Where is the {thing}?", place) for thing, place in places.items()]
        if self.sometimes(0.3):
            password = self.word(ANIMALS)
            facts.insert(self.rng.randint(0, count), f"The password is {password}.")
            questions.append(("What is the password?", password))
        messages = []
        while len(facts) > 1 and self.sometimes(0.25):
            messages += self.exchange(self.among_idle([facts.pop()]), None)
        text = self.among_idle(facts) + self.gap()
        for question, answer in self.rng.sample(questions, self.rng.randint(1, min(count, 4))):
            messages += self.exchange(text + question, answer)
            text = ""
        return messages

    def advice(self) -> list[Message]:
        """Advice before or after an observation, or in the system message. The newest advice holds."""
        messages = []
        for turn in range(self.rng.randint(1, 3)):
            sign = self.word(ANIMALS)
            action = self.partner(sign, ACTIONS)
            if self.rng.random() < 0.3:
                action += " " + self.phrase(2)
            advice = self.titled([f"{self.rng.choice(['choose', 'choose', 'Choose', 'say', 'answer'])} {action}"])
            observation = self.observation(sign)
            if turn == 0 and self.rng.random() < 0.3:
                messages.append(Message("system", self.joined([self.idle(self.rng.randint(0, 2)), advice], "\n\n")))
                messages += self.exchange(observation, action)
                continue
            parts = self.rng.sample([advice, observation], 2)
            gap = self.gap() if parts[0].endswith((".", "?")) else self.rng.choice(["\n", "\n\n"])
            messages += self.exchange(gap.join(parts), action)
        return messages

    def rules(self) -> list[Message]:
        """Advice that depends on the sign."""
        signs = self.different(ANIMALS, self.rng.randint(2, 4))
        actions = {sign: self.partner(sign, ACTIONS) for sign in signs}
        advice = self.titled([f"If the sign says {sign}, choose {action}" for sign, action in actions.items()])
        in_system = self.rng.random() < 0.5
        messages = [Message("system", advice)] if in_system else []
        text = "" if in_system else advice + "\n\n"
        for sign in self.rng.sample(signs, self.rng.randint(2, len(signs))):
            messages += self.exchange(f"{text}The sign says {sign}.", actions[sign])
            text = ""
        return messages

    def copying(self) -> list[Message]:
        span = self.phrase(8)
        request = self.rng.choice(["Repeat", "Copy"])
        return self.exchange(self.among_idle([]) + f"\n{request}: {span}", span)

    def undecided(self) -> list[Message]:
        """Observations with nothing to go by, and now and then a question about the sign."""
        messages = []
        for _ in range(self.rng.randint(1, 3)):
            sign = self.word(ANIMALS)
            if self.rng.random() < 0.25:
                messages += self.exchange(f"The sign says {sign}. What does the sign say?", sign)
            else:
                messages += self.exchange(self.observation(sign), None)
        return messages

    def exchange(self, prompt: str, reply: str | None) -> list[Message]:
        role = "tool" if self.rng.random() < 0.03 else "user"
        answer = Message("assistant", reply or self.phrase(2), undecided=reply is None)
        return [Message(role, prompt.strip()), answer]

    def observation(self, sign: str) -> str:
        options = self.rng.sample(ACTIONS, 4)
        extras = [
            f"The room is {self.word(QUALITIES)} and {self.word(QUALITIES)}.",
            f"The {self.word(CONTENT)} is {self.word(CONTENT)}.",
            f"Options: {', '.join(options)}.",
            self.idle(1),
        ]
        sentences = [extra for extra in extras if self.rng.random() < 0.2]
        if not sentences or self.rng.random() < 0.8:
            sentences.insert(self.rng.randint(0, len(sentences)), f"The sign says {sign}.")
        if self.rng.random() < 0.3:
            sentences.append(self.rng.choice(["Which door?", "Which way?", "What do you do?", "Your action?"]))
        return " ".join(sentences)

    def fact(self, thing: str, place: str) -> str:
        return f"The {thing} is {self.rng.choice(['on', 'on', 'in', 'under'])} the {place}."

    def titled(self, lines: list[str]) -> str:
        title = self.rng.choice(["Advice: ", "Advice: ", "Advice:\n", "Hint: ", "Hint:\n"])
        stop = self.rng.choice([".", ".", ""])
        return title + "\n".join(line + stop for line in lines)

    def among_idle(self, sentences: list[str]) -> str:
        mixed = list(sentences)
        while self.sometimes(0.4):
            mixed.insert(self.rng.randint(0, len(mixed)), self.idle(1))
        return self.joined(mixed, self.rng.choice([" ", " ", " ", "\n"]))

    def idle(self, sentences: int) -> str:
        """Sentences that mean nothing, so that the model learns to pass over text that it cannot read."""
        written = []
        for _ in range(sentences):
            words = [self.rng.choice(OPENERS)]
            for _ in range(self.rng.randint(1, 9)):
                words.append(self.word(COMMON) + self.rng.choices(["", ",", ":"], [30, 2, 1])[0])
            written.append(" ".join(words).rstrip(",:") + self.rng.choice("....?"))
        return " ".join(written)

    def phrase(self, most: int) -> str:
        return " ".join(self.word(CONTENT + COMMON) for _ in range(self.rng.randint(1, most)))

    def word(self, usual: list[str]) -> str:
        """Mostly one of the `usual` words, sometimes another, and rarely a made-up one."""
        if self.sometimes(0.06):
            return "".join(self.rng.choices(string.ascii_lowercase, k=self.rng.randint(2, 5)))
        return self.rng.choice(CONTENT if self.sometimes(0.3) else usual)

    def different(self, usual: list[str], count: int) -> list[str]:
        words: dict[str, None] = {}
        while len(words) < count:
            words[self.word(usual)] = None
        return list(words)

    def partner(self, first: str, usual: list[str]) -> str:
        """A word that makes no held-out pair with `first`."""
        while True:
            second = self.word(usual)
            if not is_held_out(first, second):
                return second

    def sometimes(self, share: float) -> bool:
        return self.rng.random() < share * self.level

    def gap(self) -> str:
        return self.rng.choice([" ", " ", "\n", "\n\n"])

    @staticmethod
    def joined(parts: list[str], gap: str) -> str:
        return gap.join(part for part in parts if part)


class TopicWriter(Writer):
    """Also writes undecided replies that have a topic."""

    def conversation(self) -> list[Message]:
        if self.rng.random() < 0.55:
            return super().conversation()
        opening = [Message("system", self.idle(self.rng.randint(1, 6)))] if self.rng.random() < 0.7 else []
        return opening + (self.password() if self.rng.random() < 0.35 else self.sayings())

    def sayings(self) -> list[Message]:
        """The topic is what a sign or somebody says."""
        messages = []
        for _ in range(self.rng.randint(1, 3)):
            topic = self.word(ANIMALS if self.rng.random() < 0.7 else CONTENT)
            speaker = "sign" if self.rng.random() < 0.7 else self.rng.choice(["scout", "guard", "note"])
            before = self.rng.choice(["", "", "", self.idle(1), f"The {self.word(COMMON)} is {self.word(QUALITIES)}."])
            after = self.rng.choice(
                ["", "", "", self.idle(1), f"It is {self.word(QUALITIES)}, {self.word(QUALITIES)}."]
            )
            messages += self.exchange(f"{before} The {speaker} says {topic}. {after}", None)
            messages[-1].topic = topic
        return messages

    def password(self) -> list[Message]:
        """The topic is a password that was told earlier, among signs."""
        topic = self.word(ANIMALS)
        rooms = [f"The sign says {self.word(ANIMALS)}." for _ in range(self.rng.randint(0, 3))]
        is_told = self.rng.random() < 0.85
        if is_told:
            rooms.insert(self.rng.randint(0, len(rooms)), f"The password is {topic}.")
        messages = []
        while rooms and self.rng.random() < 0.8:
            messages += [Message("user", rooms.pop()), Message("assistant", self.word(ACTIONS), undecided=True)]
        messages += self.exchange(" ".join([*rooms, "Which door does the password open?"]), None)
        messages[-1].topic = topic if is_told else ""
        return messages
