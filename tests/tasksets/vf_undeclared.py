"""A verifiers taskset that does not declare the class of its tasks."""

import verifiers.v1 as vf

__all__ = ["Greetings"]


class Greeting(vf.Task):
    pass


class Greetings(vf.Taskset):
    def load(self):
        return [Greeting(vf.TaskData(prompt="Hello"))]
