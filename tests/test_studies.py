"""What a study reports, on runs whose metrics are written by hand."""

import json
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from markdown_it import MarkdownIt
from scipy.stats import ttest_rel

import agentrl_wb as wb
from agentrl_wb.experiments.plan import Plan, write_plan
from agentrl_wb.experiments.tables import latex_text
from agentrl_wb.run_folder.reader import FORMAT

NAMES = ["a&b 5% x_y $z$ #1", r"{~^\}\|", "<b>|</b> &amp;", "[x](y) *z* `c`", "*two\nlines", "größe 日本語", "_a_ --b"]


def write_run(folder, seed, values, metric="eval/success", settings=None, **costs):
    """A run that has `values` at steps 0, 1 and so on, and the same `costs` in each later step."""
    rows = [{"step": step, metric: value} | (costs if step else {}) for step, value in enumerate(values)]
    header = {"format": FORMAT, "version": 2, "versions": {}, "changes": []}
    header["settings"] = {"seed": seed, "env": {"class": "Maze"}} | (settings or {})
    folder.mkdir(parents=True)
    (folder / "run.json").write_text(json.dumps(header))
    (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return folder


@pytest.fixture
def gather(tmp_path_factory):
    """Makes a study from each arm's final values by seed."""

    def make(finals, metric="eval/success"):
        arms = {}
        for arm, values in finals.items():
            folder = tmp_path_factory.mktemp("arm")
            arms[arm] = [write_run(folder / str(seed), seed, [0, value], metric) for seed, value in values.items()]
        return wb.Study.of(arms)

    return make


def band_limits(figure):
    heights = figure.axes[0].collections[0].get_paths()[0].vertices[:, 1]
    return heights.min(), heights.max()


def test_a_test_pairs_by_seed_and_says_which_seeds_have_no_partner(gather, caplog):
    study = gather({"mine": {2: 0.9, 0: 0.35, 1: 0.62, 7: 0.0}, "grpo": {0: 0.3, 1: 0.5, 2: 0.8}})
    table = study.test("eval/success", "mine", "grpo")
    assert list(table.columns) == ["env", "gain", "low", "high", "p", "p_holm", "seeds", "step"]
    expected = ttest_rel([0.35, 0.62, 0.9], [0.3, 0.5, 0.8])
    interval = expected.confidence_interval()
    assert table.loc[0].tolist() == pytest.approx(["Maze", 0.09, *interval, expected.pvalue, expected.pvalue, 3, 1])
    assert "seeds [7]" in caplog.text
    assert "| grpo | 0.533 (0.000, 1.000), n = 3 |" in study.table()


def test_bad_requests_name_their_cause(gather):
    study = gather({"mine": {0: 0.5}, "grpo": {1: 0.5}})
    for call, message in [
        (lambda: study.test("eval/success", "mine", "grpo"), "no common seed"),
        (lambda: study.test("eval/success", "mine", "gpro"), "Did you mean 'grpo'"),
        (lambda: study.test("eval/success", "mine", "mine"), "two different arms"),
        (lambda: study.table("eval/sucess"), "Did you mean 'eval/success'"),
        (lambda: study.table(format="html"), "latex, markdown"),
        (lambda: study.summary(x="token"), "Did you mean 'tokens'"),
    ]:
        with pytest.raises(wb.UsageError, match=message):
            call()


def test_each_environment_and_grid_point_has_its_own_row(tmp_path):
    plan = Plan(["grpo", "mine"], [0, 1, 2], until=2, envs=["a", "b"], grid={"lr": [0.1, 0.2]})
    write_plan(tmp_path, plan)
    assert list(wb.Study(tmp_path).metrics.columns) == ["env", "lr", "arm", "seed", "step"]
    for (cell, seed), folder in plan.folders(tmp_path).items():
        gain = cell.labels()["lr"] * (1 + seed) * (cell.arm == "mine")
        write_run(folder, seed, [0, 0.1 + gain, 0.2 + gain] if cell.env == "a" else [0, 0.3 - gain / 2])
    study = wb.Study(tmp_path)

    table = study.test("eval/success", "mine", "grpo")
    assert table[["env", "lr", "step"]].to_numpy().tolist() == [
        ["a", 0.1, 2],
        ["a", 0.2, 2],
        ["b", 0.1, 1],
        ["b", 0.2, 1],
    ]
    assert table["gain"].tolist() == pytest.approx([0.2, 0.4, -0.1, -0.2])
    assert table["p_holm"].tolist() == pytest.approx(4 * table["p"])
    assert study.summary()["mean"].to_dict()["a", 0.2, "mine"] == pytest.approx(0.6)
    lines = study.table().splitlines()
    assert lines[0] == "| lr | arm | a at step 2 | b at step 1 |"
    assert lines[3] == "| 0.1 | mine | 0.400 (0.152, 0.648) | 0.200 (0.076, 0.324) |"
    assert "optimistic" in lines[-1]
    panels = study.plot().axes
    assert [(axes.get_title(), len(axes.collections)) for axes in panels] == [("a", 4), ("b", 4)]


@pytest.mark.parametrize("costlier", [{"episodes": 16}, {"episodes": 4, "tokens/extra": 30}])
def test_unequal_budgets_are_compared_at_equal_tokens(tmp_path, caplog, costlier):
    plain = write_run(tmp_path / "plain", 0, [0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6], episodes=4, tokens=10)
    costly = write_run(tmp_path / "costly", 0, [0, 0.2, 0.4, 0.6, 0.8, 0.9, 1.0], tokens=40, **costlier)
    study = wb.Study.of({"plain": plain, "costly": costly})

    assert study.summary(x="tokens")[["step", "tokens", "mean"]].to_numpy() == pytest.approx(
        np.array([[6, 60, 0.6], [1.5, 60, 0.3]])
    )
    assert "compared at equal tokens" in caplog.text
    assert study.test("eval/success", "costly", "plain").loc[0, ["gain", "tokens"]].tolist() == pytest.approx(
        [-0.3, 60]
    )
    assert "at 60 tokens" in study.table() and "compared at equal tokens" in study.table(format="latex")
    (axes,) = study.plot(x="tokens").axes
    assert axes.get_xlabel().startswith("tokens") and axes.lines[-1].get_xdata() == [60, 60]

    assert study.test("eval/success", "costly", "plain", x="step")["gain"][0] == pytest.approx(0.4)
    assert "favours the costlier" in study.table(x="step")
    assert "unequal budgets" in study.plot().get_suptitle()


def test_a_summary_stays_at_equal_steps_and_warns_of_unequal_budgets(tmp_path, caplog):
    plain = write_run(tmp_path / "plain", 0, [None, 0.1], episodes=4, tokens=10)
    costly = write_run(tmp_path / "costly", 0, [None, 0.2], episodes=16, tokens=40)
    summary = wb.Study.of({"plain": plain, "costly": costly}).summary()
    assert summary[["step", "mean"]].to_numpy().tolist() == [[1, 0.1], [1, 0.2]]
    assert 'Pass x="tokens"' in caplog.text


def test_longer_replies_are_no_other_budget_and_no_run_is_read_before_its_first_value(tmp_path, caplog):
    terse = write_run(tmp_path / "terse", 0, [None, 0.1], episodes=4, tokens=10)
    wordy = write_run(tmp_path / "wordy", 0, [None, 0.2], episodes=4, tokens=40)
    study = wb.Study.of({"terse": terse, "wordy": wordy})
    assert list(study.summary().columns) == ["step", "seeds", "mean", "low", "high", "min", "max"]
    assert study.plot().axes[0].get_xlabel() == "step" and not caplog.text
    with pytest.raises(wb.UsageError, match="one ends at 10, and 'wordy' begins at 40"):
        study.summary(x="tokens")


@pytest.mark.parametrize("metric", ["eval/success", "success/hard", "truncated", "signal", "seller/clip_fraction"])
def test_the_interval_of_a_share_stays_within_0_and_1(gather, metric):
    study = gather({"a": {0: 0.1, 1: 0.9}, "b": {0: 0.8, 1: 0.1}}, metric)
    assert study.summary(metric).loc["a", ["low", "mean", "high"]].tolist() == [0, 0.5, 1]
    assert "0.500 (0.000, 1.000)" in study.table(metric)
    assert band_limits(study.plot(metric)) == (0, 1)
    assert study.test(metric, "a", "b").loc[0, ["low", "high"]].tolist() == [-1, 1]


@pytest.mark.parametrize("metric", ["reward", "reward/success", "reward/skipped", "entropy"])
def test_no_other_interval_is_cut(gather, metric):
    study = gather({"a": {0: 0.1, 1: 0.9}}, metric)
    expected = pytest.approx([0.5 - 5.0825, 0.5 + 5.0825], abs=1e-3)
    assert study.summary(metric).loc["a", ["low", "high"]].tolist() == expected
    figure = study.plot(metric)
    assert list(band_limits(figure)) == expected and figure.axes[0].get_ylim()[1] > 5
    assert "$0.500$ ($-4.582$, $5.582$)" in study.table(metric, "latex")


def test_names_stay_text_in_markdown(gather):
    text = gather({name: {0: 0.5} for name in NAMES}, "a|*b*").table("a|*b*")
    page = ElementTree.fromstring(f"<div>{MarkdownIt().enable(['table', 'strikethrough']).render(text)}</div>")
    rows = [[cell.text for cell in row] for row in page.iter("tr")]
    assert rows == [["arm", "a|*b* at step 1"], *([name.replace("\n", " "), "0.500"] for name in NAMES)]
    assert "a|*b*" in page.find("p").text


def test_names_stay_text_in_latex(gather):
    assert latex_text(r"\{a}^~ <&>") == (
        r"\textbackslash{}\{a\}\textasciicircum{}\textasciitilde{} \textless{}\&\textgreater{}"
    )
    lines = gather({name: {0: 0.5} for name in NAMES}, "a_b").table("a_b", "latex").splitlines()
    body = lines[lines.index(r"\midrule") + 1 : lines.index(r"\bottomrule")]
    names = [line.removesuffix(r" & $0.500$ \\") for line in body]
    assert len(names) == len(NAMES) and "größe 日本語" in names
    for name in names:
        unescaped = re.sub(r"\\text[a-z]+\{\}|\\[&%_$#{}]|\{[\[\]*]?\}", "", name)
        assert not set(unescaped) & set("&%_$#{}~^\\<>|[]*`")
    assert "a_b" not in "".join(lines)


def test_gathered_runs_need_different_seeds_and_should_share_their_tasks(tmp_path, caplog):
    first = write_run(tmp_path / "first", 3, [0, 1])
    again = write_run(tmp_path / "again", 3, [0, 1], settings={"eval_tasks": []})
    study = wb.Study.of({"a": [wb.Run(first)], "b": [str(again)]})
    assert list(study.runs) == [("a", 3), ("b", 3)] and "2 runs" in repr(study)
    assert "may not be comparable: eval_tasks" in caplog.text
    for arms, message in [
        ({"a": [first, again]}, "two runs with seed 3"),
        ({"a": []}, "list of runs"),
        ({"a": [3]}, "list of runs"),
        ({"a": [tmp_path]}, "holds no run"),
        ([first], "dict from names to runs"),
    ]:
        with pytest.raises(wb.UsageError, match=message):
            wb.Study.of(arms)
