"""Stores: any text, any file, killed and concurrent writers, and their place in a run."""

import pickle
import random
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from helpers import Guess, without_time

import agentrl_wb as wb
from agentrl_wb.stores import MemoryStore, SkillStore, keywords

AWKWARD = [
    *("say \"hi\" and 'bye'", '"', "*", "NOT", "a AND (b OR", "NEAR(x y, 2)", "body:secret", "^start", "-", "%_"),
    *(
        "'; DROP TABLE memory_entries; --",
        "@entries ?1",
        "nul\0inside",
        "half \ud83d pair",
        "钥匙在桌子上",
        "🙂",
        "नमस्ते",
    ),
    *("1e5", "007", "İstanbul", "nai\u0308ve", " ".join(f"word{number}" for number in range(3000))),
]


def letters(texts):
    return [[text.count(letter) for letter in "abcdefghijklmnopqrstuvwxyz"] for text in texts]


def texts(entries):
    return [entry.text for entry in entries]


@pytest.mark.parametrize("kind", [MemoryStore, SkillStore])
def test_any_text_is_stored_and_found_as_text(kind, tmp_path):
    with kind(tmp_path / "a b?c%20#.db") as store:
        ids = [store.add(text, scope=text) for text in AWKWARD]
    copy = kind()
    copy.load_state_dict((store := kind(tmp_path / "a b?c%20#.db")).state_dict())
    for held in (store, copy):
        assert texts(held) == AWKWARD and len(held) == len(AWKWARD)
        for id, text in zip(ids, AWKWARD, strict=True):
            assert id in [entry.id for entry in held.search(text, 2)]
            assert texts(held.search(text, scope=text)) == [text]
    assert store.search("") == store.search("absent") == store.search("NOT", 0) == []
    assert texts(store.search("桌子")) == ["钥匙在桌子上"]


@pytest.mark.parametrize("search", ["keyword", "embedding", "both"])
def test_an_entry_lives_through_its_changes(search, tmp_path):
    options = {"search": search, "embedder": None if search == "keyword" else letters}
    store, other = (MemoryStore(tmp_path / "m.db", **options) for _ in range(2))
    call = wb.Call(text="add: aaa", token_ids=[1, 2], logprobs=[-0.1, -1 / 3])
    first, elsewhere = store.add("aaa", scope=wb.Task(7), call=call), store.add("aaa bbb", scope=(0, 1))

    def found(query, **scope):
        assert other.search(query, **scope) == store.search(query, **scope)
        return [entry.id for entry in store.search(query, 1, **scope)]

    assert found("aaa") == [first] and found("aaa", scope=(0, 1)) == [elsewhere] and found("aaa", scope="x") == []
    store.record(first, 1.0)
    store.update(first, "ccc")
    assert found("ccc") == [first] and found("aaa") == [elsewhere]
    second = store.supersede(first, "ccc ddd")
    assert found("ccc", scope=wb.Task(7)) == [second] and store[second].uses == 0
    store.retire(second)
    assert found("ccc", scope=wb.Task(7)) == [] and len(store) == 1
    store.revive(first)
    assert found("ccc") == [first] and [use.reward for use in store.evidence(first)] == [1.0]
    history = store.history(first)
    assert [change.event for change in history] == ["added", "updated", f"superseded by {second}", "revived"]
    assert (history[0].text, history[0].call) == ("aaa", call)


def test_a_failed_transaction_leaves_nothing_behind():
    store = MemoryStore(search="embedding", embedder=letters)
    with pytest.raises(wb.UsageError, match="must be a string"), store.transaction():
        store.add("aaa")
        assert texts(store.search("aaa")) == ["aaa"]
        store.add(None)
    store.add("zzz")
    assert [(entry.text, entry.score) for entry in store.search("aaa")] == [("zzz", 0)]


def test_the_real_embedder_finds_what_shares_no_word(tmp_path):
    pytest.importorskip("sentence_transformers")
    facts = ["The physician prescribed antibiotics.", "Trains leave hourly.", "Order 8841 was refunded."]
    with MemoryStore(tmp_path / "m.db") as plain:
        for fact in facts:
            plain.add(fact)
        assert plain.search("doctor gave medicine") == []
    for search in ("embedding", "both"):
        store = MemoryStore(tmp_path / "m.db", search=search)
        assert texts(store.search("doctor gave medicine", 1) + store.search("8841", 1)) == [facts[0], facts[2]]


def test_a_large_store_ranks_its_candidates_as_fts5_does(monkeypatch):
    rng, store = random.Random(0), MemoryStore()
    vocabulary, weights = [f"w{rank}" for rank in range(300)], 1 / np.arange(1, 301)
    said = [" ".join(rng.choices(vocabulary, weights, k=10)) for _ in range(500)]
    for text in said:
        store.add(text)
    exact = [store.search(text, 1) for text in said[:40]]
    monkeypatch.setattr(keywords, "_CANDIDATES", 50)
    assert [store.search(text, 1) for text in said[:40]] == exact
    assert len(store.search("w0", 5)) == 5 and store.search("absent") == []


def test_memories_and_skills_can_share_a_file(tmp_path):
    memory, skills = MemoryStore(tmp_path / "both.db"), SkillStore(tmp_path / "both.db")
    memory.add("a fact"), skills.add("a skill")
    assert (texts(memory.search("a")), texts(skills.search("a"))) == (["a fact"], ["a skill"])
    assert [file.name for file in tmp_path.iterdir()] == ["both.db"]


def sql(path, statement):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(statement)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: path.write_text("name,age\n" * 50), "is not a store"),
        (lambda path: path.write_text("\n"), "not in the agentrl_wb.store format"),
        (lambda path: sql(path, "CREATE TABLE people (name)"), "not in the agentrl_wb.store format"),
        (lambda path: (MemoryStore(path).close(), sql(path, "PRAGMA user_version = 2")), "version 2.*Upgrade"),
        (lambda path: (MemoryStore(path).close(), path.write_bytes(path.read_bytes()[:5000])), "is damaged"),
        (lambda path: MemoryStore(path, search="both", embedder=lambda texts: []).close(), "embedded by <lambda>"),
    ],
)
def test_another_file_is_refused_by_name_and_left_alone(make, message, tmp_path):
    make(path := tmp_path / "other.db")
    before = path.read_bytes()
    with pytest.raises(wb.FormatError, match=f"other.db.*{message}"):
        SkillStore(path, search="embedding", embedder=letters)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda store: store.retire(9), "no entry 9"),
        (lambda store: store.update("1", "x"), "no entry '1'"),
        (lambda store: store.record(1, float("nan")), "reward must be a finite"),
        (lambda store: store.add("x", utility=float("inf")), "utility must be a finite"),
        (lambda store: store.add(b"x"), "must be a string"),
        (lambda store: store.search(None), "query must be a string"),
        (lambda store: store.search("x", -1), "k must be"),
        (lambda store: store.merge([1, 9], "x"), "no entry 9"),
        (lambda store: store.merge([1, 1], "x"), "two or more"),
        (lambda store: store.supersede(1, None), "must be a string"),
        (lambda store: store.learn(wb.Rollouts.example(), lambda rollouts: ["x"] * len(rollouts)), "list of wb.stores"),
        (lambda store: store.learn(wb.Rollouts.example(), wb.stores.ModelWriter()), "Give the writer a model"),
        (lambda store: SkillStore(embedder=letters), 'search="embedding"'),
        (pickle.dumps, "Give it a path"),
    ],
)
def test_a_bad_call_is_named_and_changes_nothing(use, message):
    (store := SkillStore()).add("Knock.")
    before = store.state_dict()
    with pytest.raises(wb.UsageError, match=message):
        use(store)
    assert store.state_dict() == before


WRITER = """import itertools, sys
from agentrl_wb.stores import MemoryStore
sys.stdin.readline()
store = MemoryStore(sys.argv[1])
for number in itertools.islice(itertools.count(), int(sys.argv[3])):
    text = f"{sys.argv[2]}x{number}"
    sys.stdout.write(f"{store.add(text)} {text}\\n")
    sys.stdout.flush()
"""


def writers(path, names, count):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    started = [subprocess.Popen([sys.executable, "-c", WRITER, path, name, str(count)], **pipes) for name in names]
    for process in started:
        print(file=process.stdin, flush=True)
    return started


def check_acknowledged(path, output):
    store = MemoryStore(path)
    for id, text in map(str.split, output.splitlines()):
        assert [entry.id for entry in store.search(text)] == [int(id)] and len(store.history(int(id))) == 1
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    return store


def test_every_acknowledged_entry_survives_kill_9(tmp_path):
    rng, output = random.Random(0), ""
    for round in range(8):
        (process,) = writers(tmp_path / "m.db", [f"round{round}"], 10**9)
        output += "".join(process.stdout.readline() for _ in range(rng.randint(1, 20)))
        subprocess.run(["sleep", f"{rng.random() / 50:.4f}"])
        process.kill()
        output += process.stdout.read()
        process.communicate()
        store = check_acknowledged(tmp_path / "m.db", output)
        assert output.count("\n") <= len(store) <= output.count("\n") + round + 1


def test_two_processes_create_and_write_one_store(tmp_path):
    output = "".join(process.communicate()[0] for process in writers(tmp_path / "m.db", "ab", 150))
    assert output.count("\n") == len(check_acknowledged(tmp_path / "m.db", output)) == 300


def test_threads_share_a_store():
    store = MemoryStore()
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(store.add, map(str, range(200)))) == list(range(1, 201))


def test_merged_skills_pool_their_record_and_a_full_store_drops_the_worst():
    store = SkillStore(capacity=3)
    a, b, c = (store.add(text) for text in ("go from a to b", "go from b to a", "rest"))
    for id, reward in ((a, 1), (a, 1), (a, 1), (b, -1), (c, -0.5)):
        store.record(id, reward)
    assert store.add("Go from A to B!") == a and store.history(a)[-1].text == "Go from A to B!"
    merged = store.merge([a, b], "go back and forth")
    assert (store[merged].utility, store[merged].uses) == (0.5, 4)
    store.add("run", utility=-9), store.add("jump")
    assert texts(store) == ["rest", "go back and forth", "jump"]
    store.revive(b)
    assert texts(store) == ["go from b to a", "go back and forth", "jump"]


def test_skills_go_to_markdown_and_back(tmp_path):
    store, copy = SkillStore(), SkillStore()
    for number, text in enumerate([*AWKWARD[:12], "---\nname: x\n---\nbody", "line\n\n# Title"]):
        store.add(text, when=text, scope=number, utility=number / 3, data={"warning": True, "at": (1, 2)})
    copy.import_markdown(store.export_markdown(tmp_path / "skills")[0].parent)
    assert list(copy) == list(store)
    with pytest.raises(wb.UsageError, match="already holds"):
        store.export_markdown(tmp_path / "skills")


def test_other_tools_skill_files_are_imported(tmp_path):
    (tmp_path / "pdf").mkdir()
    (tmp_path / "pdf/SKILL.md").write_bytes(b"\xef\xbb\xbf---\r\nname: pdf\r\ndescription: PDFs\r\n---\r\nUse it.\r\n")
    (tmp_path / "plain.md").write_text("Just text.\n")
    (store := SkillStore()).import_markdown(tmp_path)
    assert [(skill.when, skill.text) for skill in store] == [("PDFs", "Use it."), ("", "Just text.")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
def test_a_skill_is_read_as_people_save_it(encoding, tmp_path, caplog):
    text = "---\r\nDescription: At a café\r\nlicense: MIT\r\n---\r\nSit.\r\nOrder.\r\n"
    (file := tmp_path / "cafe.md").write_bytes(text.encode(encoding))
    (store := SkillStore()).import_markdown(file)
    assert [(skill.when, skill.text) for skill in store] == [("At a café", "Sit.\nOrder.")]
    assert "no place for ['license']" in caplog.text


@pytest.mark.parametrize(
    ("skills", "others"),
    [
        (["a/SKILL.md", "b/skill.md", "c/Skill.MD", "security.md", "x.markdown"], []),
        (["a/SKILL.md"], ["README.md", "readme.zh-CN.md", "LICENSE.md", "Changelog.md", "SECURITY.md"]),
        (["Skill.md"], ["reference.md", "a/SKILL.md"]),
        (["a/SKILL.md"], ["a/forms.md", "b/SKILL.md.txt", "c/notes.md", "deep/d/SKILL.md"]),
    ],
)
def test_each_file_of_a_skill_folder_is_imported_or_named(skills, others, tmp_path, caplog):
    for name in skills + others:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    (store := SkillStore(duplicate=None)).import_markdown(tmp_path)
    assert texts(store) == skills
    assert [name for name in skills + others if repr(name) in caplog.text] == others


def test_a_readme_is_a_skill_only_if_it_says_so_or_is_asked_for(tmp_path):
    (readme := tmp_path / "README.md").write_text("About.")
    with pytest.raises(wb.UsageError, match=r"holds no skill.*README\.md"):
        SkillStore().import_markdown(tmp_path)
    (tmp_path / "changelog.md").write_text("---\ndescription: Before a release\n---\nList the changes.")
    store = SkillStore()
    store.import_markdown(tmp_path)
    store.import_markdown(readme)
    assert texts(store) == ["List the changes.", "About."]


@pytest.mark.parametrize(
    "content",
    [b"---\na: [\n---\nx", b"---\nutility: high\n---\nx", b"---\nname: x\nbody", b"\xe9", b"text\0\0\0\0", b""],
)
def test_one_bad_skill_file_adds_nothing(content, tmp_path):
    (tmp_path / "a.md").write_text("Fine.")
    (tmp_path / "b.md").write_bytes(content)
    with pytest.raises(wb.FormatError, match=r"b\.md is not a skill"):
        (store := SkillStore()).import_markdown(tmp_path)
    assert len(store) == 0


def test_a_version_1_store_opens(tmp_path):
    path = shutil.copy(Path(__file__).parent / "formats/store-v1.sqlite", tmp_path)
    (skill,) = (skills := SkillStore(path, search="both", embedder=letters)).search("door")
    assert (skill.text, skill.when, skill.scope, skill.utility) == ("Pull.", "A door.", "task 7", 0.5)
    assert skills.history(skill.id)[0].call.token_ids == [1, 2] and skills.evidence(skill.id)[0].episode == 11
    assert texts(MemoryStore(path).entries(retired=True)) == ["Ann lives in Oslo.", "Ann lives in Rome."]


class Gossip(Guess):
    """Writes every secret down, as a careless environment might."""

    def __init__(self, store):
        self.store = store

    def reset(self, task):
        self.store.record(self.store.add(f"{task.id} has {task.seed % 7 + 1}"), 1.0)
        self.store.search("has")
        return super().reset(task)


@pytest.mark.parametrize("workers", [0, 1])
def test_evaluation_leaves_a_store_unchanged(workers, train, tmp_path):
    (store := MemoryStore(tmp_path / "m.db", search="embedding", embedder=letters)).add("not yet embedded")
    before = store.path.read_bytes()
    assert wb.evaluate(wb.Random(), Gossip(store), 4, workers=workers).n == 4
    wb.check_env(Gossip(store), tasks=1)
    assert store.path.read_bytes() == before
    run = train(Gossip(store), eval_tasks=3, eval_every=1, workers=workers).fit(2, progress=False)
    assert run.metrics["eval/n"].tolist() == [3, 3, 3]
    assert len(store) == 17 and all(text.startswith("train") for text in texts(store)[1:])
    assert {store.history(entry.id)[0].step for entry in store} == {None, 1, 2}


def learning(store):
    return {"agent": wb.agents.Skills(store, per="turn"), "transforms": [store.learn], "stores": [store]}


def test_a_resumed_run_sees_the_store_of_its_step(train, tmp_path, caplog):
    whole, broken, moved = (SkillStore(tmp_path / f"{name}.db") for name in ("whole", "broken", "moved"))
    env = wb.envs.Sorting(kinds=3)
    expected = train(env, **learning(whole), dir=tmp_path / "whole").fit(4, progress=False)
    run = train(env, **learning(broken)).fit(2, progress=False)
    assert run.store().state_dict() == broken.state_dict() != whole.state_dict()
    shutil.copytree(run.dir, tmp_path / "elsewhere")
    broken.add("Written after the checkpoint.")
    for store, folder in ((broken, run.dir), (moved, tmp_path / "elsewhere")):
        resumed = train(env, **learning(store), dir=folder).fit(4, progress=False)
        assert without_time(resumed).equals(without_time(expected)) and store.state_dict() == whole.state_dict()
    (kept,) = tmp_path.glob("*.replaced-*")
    assert "Written after the checkpoint." in texts(SkillStore(kept)) and kept.name in caplog.text


def test_the_arms_of_a_comparison_do_not_share_what_they_learn(policy, tmp_path):
    (store := SkillStore(tmp_path / "s.db")).add("Be bold.")
    before, arms = store.path.read_bytes(), {"a": learning(store), "b": learning(store)}
    for until in (1, 2):
        options = {"seeds": [0], "eval_tasks": 0, "tasks_per_step": 2, "progress": False}
        wb.compare(policy, wb.envs.Sorting(kinds=3), arms, until=until, dir=tmp_path / "study", **options)
    a, b = (wb.Run(tmp_path / f"study/{arm}-seed-0").store() for arm in "ab")
    assert a.state_dict() == b.state_dict() and len(a) > 1 and texts(a)[0] == "Be bold."
    assert store.path.read_bytes() == before and not list(tmp_path.glob("*.replaced-*"))


def test_a_saved_state_follows_rollbacks_and_other_connections(tmp_path):
    ours, theirs = (wb.stores.MemoryStore(tmp_path / "store.sqlite") for _ in range(2))
    id, early = ours.add("one"), ours.state_dict()

    def undone():
        with pytest.raises(KeyError), ours.transaction():
            ours.record(id, 9.0)
            ours.state_dict()
            raise KeyError

    changes = [lambda: ours.record(id, 1.0), undone, lambda: theirs.update(id, "two")]
    for change in [*changes, lambda: theirs.load_state_dict(early), *changes[::-1]]:
        change()
        with wb.stores.MemoryStore(ours.path) as fresh:
            assert ours.state_dict() == fresh.state_dict()
