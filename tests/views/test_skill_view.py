"""The skill browser."""

import gc
import pickle
import shutil
import weakref
from types import SimpleNamespace

import pytest
from IPython.core.events import EventManager, available_events
from page_reading import blocks_in, words_in

import agentrl_wb as wb
from agentrl_wb.core.pages.blocks import Table


def rows(view):
    return blocks_in(view, Table)[0].rows


def learning(seeds=range(3)):
    store = wb.stores.SkillStore()
    agent = wb.agents.Skills(store, k=1, per="turn")
    played = [store.learn(wb.rollout(wb.Random(), wb.envs.Sorting(kinds=3), seed=seed, agent=agent)) for seed in seeds]
    return store, wb.Rollouts(group for rollouts in played for group in rollouts)


@pytest.fixture
def store():
    store = wb.stores.SkillStore(duplicate=None)
    with store.transaction():
        for number in range(1, 26):
            store.add(f"Take door {number}.", when="A long corridor. " * 120, utility=number % 5 - 2)
    return store


def test_rows_show_the_advice_and_choose_by_id(store):
    view = wb.views.skills(store)
    assert [str(row.cells[1]) for row in rows(view)[:2]] == ["Take door 4.", "Take door 9."]
    assert view.set(**rows(view)[1].sets)["id"] == 9 and view["skill"] == 1 and "Skill 9" in words_in(view)
    assert view.set(skill=24)["id"] == 25 and view["page"] == 2 and "21 to 25" in words_in(view)
    assert view.set(page=1)["skill"] == 10
    for bad in (0, 26, 1.5, "9"):
        with pytest.raises(wb.UsageError, match=r"id must be|has no entry"):
            view.set(search="door 1", id=bad)
        assert (view["search"], view["skill"], view["page"]) == ("", 10, 1)


def test_a_utility_of_zero_has_no_colour(store):
    view = wb.views.skills(store).set(page=1)
    utilities = [row.cells[3].spans[0] for row in rows(view)]
    assert {(span.text, span.fill.endswith("00")) for span in utilities} == {("0", True), ("-1.00", False)}
    assert "Utility: -2.00" in words_in(view)
    rounded = wb.stores.SkillStore()
    rounded.add("Wait.", utility=0.1 + 0.2 - 0.3)
    assert rows(wb.views.skills(rounded))[0].cells[2].spans[0].fill.endswith("00")


def test_filters_leave_the_meaning_of_skill(store):
    store.retire(4)
    view = wb.views.skills(store)
    assert [row.sets["id"] for row in rows(view.set(status="retired"))] == [4] and view["skill"] == 24
    assert [row.sets["id"] for row in rows(view.set(status="all", search="DOOR 25"))] == [25]
    assert view.set(skill=0)["id"] == 9
    assert "0 of 25" in words_in(view.set(search="window")) and view["id"] is None


def test_the_history_collapses_repeats_and_counts_what_it_leaves_out():
    store = wb.stores.SkillStore()
    for _ in range(9):
        store.add("Knock first.")
    view = wb.views.skills(store)
    assert words_in(view).count("repeated") == 1 and "repeated 8 times" in words_in(view)
    for _ in range(10):
        store.retire(1)
        store.revive(1)
    store.supersede(1, "Ring first.")
    assert "16 lines left out" in words_in(view) and "superseded by 2" in words_in(view)


def test_an_open_view_follows_its_store(tmp_path, monkeypatch):
    events = EventManager(None, available_events)
    monkeypatch.setattr("IPython.get_ipython", lambda: SimpleNamespace(events=events))
    store = wb.stores.SkillStore(tmp_path / "skills.sqlite")
    view = wb.views.skills(store)
    page = view.widget()
    assert "no entries yet" in page.html

    with wb.stores.SkillStore(store.path) as other:
        other.add("Knock first.", utility=1)
        other.add("Ring twice.")
    events.trigger("post_run_cell", None)
    assert "2 active" in page.html
    store.retire(1)
    assert "1 active, 1 retired" in view.html() and (view["id"], view["skill"]) == (1, 1)
    events.trigger("post_run_cell", None)
    assert "1 retired" in page.html

    with pickle.loads(pickle.dumps(store)) as twin:
        assert len(twin) == 1
    unshown = weakref.ref(wb.views.skills(store))
    gc.collect()
    assert unshown() is None
    store.close()
    events.callbacks["post_run_cell"][0](None)
    assert "1 retired" in page.html and len(events.callbacks["post_run_cell"]) == 1


def test_an_episode_opens_where_it_was_shown_the_advice():
    store, rollouts = learning()
    skill = max(store, key=lambda entry: entry.uses)
    view = wb.views.skills(store, rollouts).set(id=skill.id)
    listed = [row.sets["episode"] for row in blocks_in(view, Table)[2].rows]
    seeds = [use.episode for use in store.evidence(skill.id)]
    assert [rollouts.episodes[number].seed for number in listed] == seeds[:8]
    for number in listed:
        assert f"Advice:\n{skill}" in words_in(view.set(episode=number))
    origins = {seed for change in store.history(skill.id) for seed in change.episodes}
    assert rollouts.episodes[view.set(evidence="written from")["episode"]].seed in origins
    assert not any(doubt in words_in(view) for doubt in ("nothing to do", "lack", "never"))
    assert "These rollouts lack" in words_in(wb.views.skills(store, rollouts[:4]).set(id=skill.id, evidence="used in"))


def test_episodes_of_something_else_are_said_to_be_so():
    store, _ = learning()
    other = wb.stores.SkillStore()
    other.add("Where does it go? Anywhere.")
    strangers = [
        wb.rollout(wb.Random(), wb.envs.Courier(), seed=1),
        wb.rollout(wb.Random(), wb.envs.Sorting(kinds=3), seed=1, agent=wb.agents.Skills(other)),
        wb.evaluate(wb.Random(), wb.envs.Courier(), 2, seed=7),
    ]
    for episodes in strangers:
        assert "nothing to do with this store" in words_in(wb.views.skills(store, episodes))
    by_seed_alone = wb.views.skills(store, wb.rollout(wb.Random(), wb.envs.Courier())).set(evidence="written from")
    assert "never met its situation" in words_in(by_seed_alone)
    same_seeds = wb.rollout(wb.Random(), wb.envs.Sorting(kinds=3), seed=1)
    used = max(store, key=lambda entry: entry.uses).id
    assert "never saw it" in words_in(wb.views.skills(store, same_seeds).set(id=used))
    for arguments, message in (([[]], "store must be"), ([store, "runs/a"], "episodes must be")):
        with pytest.raises(wb.UsageError, match=message):
            wb.views.skills(*arguments)


def test_a_pruned_run_shows_the_rest(tmp_path):
    store = wb.stores.SkillStore()
    parts = {"agent": wb.agents.Skills(store, k=1, per="turn"), "transforms": [store.learn], "losses": []}
    trainer = wb.Trainer(wb.pocket(), wb.envs.Sorting(kinds=3), **parts, eval_tasks=0, keep_episodes=2, dir=tmp_path)
    run = trainer.fit(4, progress=False)
    skill = max(store, key=lambda entry: entry.uses)
    steps = [use.step for use in store.evidence(skill.id)]
    view = wb.views.skills(store, run).set(id=skill.id)
    assert f"pruned {steps.count(2)} of the {len(steps)} episodes" in words_in(view)
    for step in (3, 4):
        words = words_in(view.set(step=step))
        assert f"Listed: {steps.count(step)} episodes of step {step}" in words and f"Advice:\n{skill}" in words
    assert "Listed:" not in words_in(view.set(evidence="written from", step=1))
    other = wb.stores.SkillStore()
    other.add("Knock first.")
    assert "this run seem to have nothing to do with this store" in words_in(wb.views.skills(other, run))
    shutil.rmtree(tmp_path / "episodes")
    assert f"pruned {len(steps)} of the" in words_in(wb.views.skills(store, run).set(id=skill.id))


def test_skills_stay_text(tmp_path):
    markup = "<script>alert(1)</script> $x^$ \ud800"
    store = wb.stores.SkillStore()
    store.add(markup, when=markup, scope=markup, call=wb.Call(model=markup))
    store.update(1, markup + " again")
    store.record(1, 1.0)
    view = wb.views.skills(store).set(search="<script>")
    assert "<script>" not in view.html() and "&lt;script&gt;" in view.html()
    view.save(tmp_path / "skills.pdf")
    assert (tmp_path / "skills.pdf").read_bytes().startswith(b"%PDF")
