"""Which edits count as another experiment."""

import pytest
from helpers import defined

from agentrl_wb.run_folder.fingerprint import describe

IMPORTS = "import re, enum, functools, types, dataclasses, numpy as np, pandas as pd\n"


@pytest.mark.parametrize(
    "source",
    [
        "W = {'a': X}\nthing = lambda e: W['a']",
        "W = [X]\nthing = lambda e: sum(W)",
        "W = np.array([X])\nthing = lambda e: W.sum()",
        "P = re.compile('X')\nthing = lambda e: P.match(e)",
        "cfg = types.SimpleNamespace(a=X)\nthing = lambda e: cfg.a",
        "class cfg: a = X\nthing = lambda e: cfg.a",
        "@dataclasses.dataclass\nclass C:\n    a: int\ncfg = C(X)\nthing = lambda e: cfg.a",
        "@functools.cache\ndef helper(): return X\nthing = lambda e: helper()",
        "helper = functools.partial(max, X)\nthing = lambda e: helper(0)",
        "inner = wb.episode_reward(lambda e: X)\nthing = lambda e: inner(e)",
        "utils = types.ModuleType('utils')\nutils.grade = lambda: X\nthing = lambda e: utils.grade()",
        "def thing(e, size=X): return size",
        "thing = lambda e: [a + X for a in e]",
        "thing = wb.estimator(lambda group: X)",
        "class A(wb.Env):\n    def step(self, a): return X\n"
        "class B(A):\n    def step(self, a): super().step(a)\nthing = B()",
        "class H:\n    def go(self): return X\nclass A(wb.Env):\n    def step(self, a): H().go()\nthing = A()",
        "class A(wb.Env): tools = [{'name': 'X'}]\nthing = A()",
        "class A(wb.Env):\n    def __init__(self): self._size = X\nthing = A()",
        "class A(wb.Env):\n    def __init__(self, n): self.n = n\n    def step(self, a): self.n -= 1\nthing = A(X)",
        "thing = Guess()\nthing.level = enum.Enum('Level', 'a b')(X)",
        "thing = Guess()\nthing.table = pd.DataFrame({'a': [X]})",
        "thing = [wb.Task(data=pd.Series({'a': X}))] * 100",
    ],
)
def test_an_edit_is_noticed(source):
    first, again, edited = (describe(defined(IMPORTS + source.replace("X", value))) for value in "112")
    assert first == again != edited


@pytest.mark.parametrize(
    "source",
    [
        "cache = {}\ndef thing(e): cache[e] = 1",
        "log = []\nthing = lambda e: log.append(e)",
        "n = 0\ndef bump():\n    global n\n    n += 1\ndef thing(e):\n    bump()\n    return n",
        "class J:\n    def __init__(self): self.cache = {}\n    def __call__(self, e): self.cache[e] = 1\nthing = J()",
        "class J:\n    @functools.cached_property\n    def model(self): return 1\n"
        "    def __call__(self, e): self.model\nthing = J()",
    ],
)
def test_use_is_no_edit(source):
    thing = defined(IMPORTS + source)
    before = describe(thing)
    thing("episode")
    assert describe(thing) == before


def test_moving_code_or_raising_a_limit_is_no_edit():
    source = "def f(e):\n    return 1 if re.match('a', e) else 0\n"
    source += "thing = [wb.episode_reward(f, timeout=X), wb.Sampling(batch_size=X)]"
    in_a_cell = defined(f"exec('import re')\n\n{source.replace('X', '1')}")
    assert describe(in_a_cell) == describe(defined(f"import re\n{source.replace('X', '2')}"))
