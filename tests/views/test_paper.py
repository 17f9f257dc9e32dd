"""Blocks as a figure, and the figure as a file."""

import io
import math
import random
import re
import shutil
import subprocess
from itertools import combinations
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import _text_helpers
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.font_manager import FontProperties, findfont, get_font

import agentrl_wb as wb
from agentrl_wb.core.pages.blocks import (
    Bubble,
    Button,
    Cell,
    Columns,
    Fold,
    Grid,
    Row,
    Section,
    Span,
    Table,
    Text,
    Toolbar,
    heading,
    note,
    text,
)
from agentrl_wb.core.pages.colours import colour_key
from agentrl_wb.views import fonts
from agentrl_wb.views.curves import curve_charts, curves
from agentrl_wb.views.paper.boxes import Shape, Writing
from agentrl_wb.views.paper.direction import left_to_right, levels
from agentrl_wb.views.paper.files import figure_bytes
from agentrl_wb.views.paper.measuring import text_width
from agentrl_wb.views.paper.page import page_figure
from agentrl_wb.views.paper.paragraphs import text_box
from agentrl_wb.views.style import chart, new_figure

pytestmark = pytest.mark.filterwarnings("error:Glyph")
needs_poppler = pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs poppler-utils")
ARABIC = "افتح الباب رقم 12 الآن."
CHINESE = "打开冰箱。里面有一个苹果。"
GRID = Grid(
    "GRPO $x^$",
    ["0", "a long name for a column"],
    ["won", "lost"],
    [[Cell("+1.00", 1.0, selected=True), Cell("n/a")], [Cell("-0.50", -0.5, marked=True)]],
    limit=1.0,
    remark="a remark that is too long to stand beside the title of so small a grid",
)


def poppler(tool, figure, *arguments):
    return subprocess.run([tool, *arguments], input=figure_bytes(figure, "pdf"), capture_output=True, check=True)


def svg_lines(figure):
    root = ElementTree.fromstring(figure_bytes(figure, "svg"))
    return [element.text for element in root.iter("{http://www.w3.org/2000/svg}text")]


def written(figure):
    return [label.get_text() for label in figure.texts]


def marks_of(box, kind):
    return [placed for placed in box.marks() if isinstance(placed.mark, kind)]


def test_no_text_overlaps_or_leaves_the_page():
    def line(axes):
        axes.plot([0, 1], [0, 123456], label="a line")
        axes.set(title="A title that is much wider than its chart", xlabel="step", ylabel="tokens")

    words = "You see a desk, a lamp and a put-away drawer. " * 5
    row = Row([text("1"), text(words), text(ARABIC)], selected=True)
    actions = Grid("Actions", ["0", "1"], ["won"], [[Cell("open the fridge\nnow"), Cell("look")]])
    blocks = [
        heading("Group 0", words),
        Section([Bubble("a speaker with a long name", text("x" * 400)), Bubble("model", text(ARABIC * 9), "said")]),
        Table(["no.", "task", "last action"], [row, row], [1, 6, 2]),
        Columns([[text(words)], [text(words)], [text(words)]], least=25),
        Columns([[GRID], [actions], [chart(line, 2, 1.6, "A line")]]),
        colour_key("advantage", 1),
    ]
    figure = page_figure(blocks)
    figure.set_dpi(300)
    renderer = RendererAgg(1, 1, 300)
    figure.draw(renderer)
    grid, plot = figure.axes
    labels = [*figure.texts, grid.title, *grid.texts, *grid.get_xticklabels(), *grid.get_yticklabels()]
    boxes = [label.get_window_extent(renderer).padded(-2) for label in labels] + [plot.get_tightbbox(renderer)]
    assert figure.get_figwidth() == pytest.approx(7)
    assert all(figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max) for box in boxes)
    assert not any(one.overlaps(other) for one, other in combinations(boxes, 2))


def test_a_page_is_as_wide_as_its_content_needs():
    wide = Grid("wide", [str(turn) for turn in range(30)], ["0"], [[Cell("+0.0012", 1)] * 30], limit=1)
    assert page_figure([GRID]).get_figwidth() < 3.5 and page_figure([wide]).get_figwidth() > 12
    assert figure_bytes(page_figure([]), "png").startswith(b"\x89PNG")


def test_only_charts_and_grids_with_values_are_axes():
    words = Grid("Actions", ["0"], ["won"], [[Cell("look")]])
    figure = page_figure([text("hello"), words, GRID, Grid("empty", [], [], []), colour_key("advantage", 1)])
    (axes,) = figure.axes
    assert axes.get_title() == GRID.title and "look" in written(figure)
    np.testing.assert_array_equal(axes.images[0].get_array().filled(np.nan), [[1, np.nan], [-0.5, np.nan]])
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_a_figure_shows_what_is_open_on_the_screen():
    blocks = [
        Toolbar(buttons=[Button("next")]),
        text("a " * 500 + "needle " + "b " * 500, key="long"),
        Fold(note("closed"), lambda: [text("first body")], "closed"),
        Fold(note("open"), lambda: [text("second body")], "open", open=True),
    ]

    def shown(*toggled):
        page = " ".join(written(page_figure(blocks, toggled)))
        return [word for word in ("next", "needle", "first body", "second body") if word in page]

    assert shown() == ["second body"]
    assert shown("long", "closed", "open") == ["needle", "first body"]


def test_any_text_stays_text(monkeypatch):
    monkeypatch.setitem(matplotlib.rcParams, "text.usetex", True)
    odd = "$x^$ <b>&amp;\x00\x1b\ud800\uffff\u202e\t😀"
    shown = r"$x^$ <b>&amp;\x00\x1b\ud800\uffff\u202e    😀"
    grid = Grid(odd, ["0"], [odd], [[Cell("$y^$", 1)]], limit=1)
    figure = page_figure([text(odd), grid, chart(lambda axes: axes.plot([1, 1000]), 2, 1.5, "")])
    figure.axes[1].xaxis.set_major_formatter(lambda value, _: "$z^$")
    figure.axes[1].set_yscale("log")
    lines = svg_lines(figure)
    assert lines.count(shown) == 3 and {"$y^$", "$z^$", "1000"} <= set(lines)
    figure.savefig(io.BytesIO(), format="pdf", bbox_inches="tight")


def test_wrapping_keeps_every_character_within_the_width():
    draw = random.Random(0)
    pieces = ["the", " ", "  ", "-", "fridge", "x" * 60, "\n", "打开", "。", "「", "12.5", "é", "e\u0301"]
    for _ in range(60):
        styles = ["plain", "plain", "bold", "code", "muted", "chip"]
        spans = [Span(draw.choice(pieces), draw.choice(styles)) for _ in range(draw.randrange(30))]
        width = draw.uniform(30, 300)
        with fonts.quiet_fonts():
            lines = marks_of(text_box(Text(spans), width), Writing)
            assert all(x + text_width(mark.text, mark.font) < width + 2 for x, _, mark, _ in lines)
        assert "".join(mark.text for _, _, mark, _ in lines).replace(" ", "") == "".join(str(Text(spans)).split())
    assert "".join(written(page_figure([text("x" * 10_000)]))) == "x" * 10_000


def test_runs_stand_in_the_order_that_matplotlib_gives_their_characters():
    draw = random.Random(0)
    font = get_font(findfont(FontProperties(family=["DejaVu Sans"])))
    words = ["אב", "גד", "go", "up", "12", "3.5", "40%", "(אב)", "(go)", "go(אב)", "אב,", "up.", '"גד"']
    for _ in range(300):
        line = " ".join(draw.choices(words, k=draw.randint(1, 6)))
        ours = [character for _, character in left_to_right(list(zip(levels(line), line, strict=True)))]
        assert ours == [item.char for item in _text_helpers.layout(line, font)], line


def test_colours_lie_under_their_arabic_tokens():
    tokens = [Span("اف", fill="#000001"), Span("تح", fill="#000002"), Span(" الباب", fill="#000003")]
    box = text_box(Text(tokens), 200)
    ((left, _, line, _),) = marks_of(box, Writing)
    first, second, third = marks_of(box, Shape)
    assert line.text == "افتح الباب" and first.x + first.mark.width == pytest.approx(200)
    assert left == pytest.approx(third.x) and third.x < second.x < first.x
    assert third.mark.width == pytest.approx(text_width(" الباب", line.font))
    assert svg_lines(page_figure([Text(tokens)])) == [f"\u202b{line.text}\u202c"]


@needs_poppler
def test_a_pdf_has_truetype_text_that_can_be_searched():
    tokens = [Span(piece, fill="#1482cd40") for piece in ("open", " the", " of", "fice", " file")]
    figure = page_figure([Bubble("model", Text(tokens)), text(ARABIC), GRID])
    found = poppler("pdftotext", figure, "-", "-")
    assert all(words in found.stdout.decode() for words in ("open the office file", "الباب", "GRPO $x^$", "-0.50"))
    listed = poppler("pdffonts", figure, "-").stdout.decode().splitlines()[2:]
    assert listed and all("TrueType" in font for font in listed) and not found.stderr


@needs_poppler
def test_chinese_is_drawn_in_every_figure(caplog):
    if fonts.lacking(fonts.with_fallbacks(FontProperties(), CHINESE), CHINESE):
        pytest.skip("needs a Chinese font, such as fonts-noto-cjk")
    page = page_figure([text(CHINESE * 10), Text([Span(CHINESE, "bold")], monospace=True)])
    assert len(page.texts) == 3 and not any(line.startswith("。") for line in written(page))
    for figure in (page, curves([{"step": 1, "reward/env": 1, f"reward/{CHINESE}": 0}])):
        found = poppler("pdftotext", figure, "-", "-")
        assert CHINESE in found.stdout.decode() and not found.stderr
        assert not fonts.choose_fonts(figure)
    assert not caplog.text


def test_missing_fonts_give_one_warning(monkeypatch, caplog):
    monkeypatch.setattr(fonts, "_installed_families", lambda: ["DejaVu Sans"])
    fonts._warn_once.cache_clear()
    figure = page_figure([text("你好世界 नमस्ते"), heading("再见")])
    assert all(figure_bytes(figure, kind) for kind in ("png", "pdf")) and "再见" in svg_lines(figure)
    (warning,) = caplog.messages
    assert "Chinese" in warning and "Devanagari" in warning and "fonts-noto-cjk fonts-noto-core" in warning


@needs_poppler
def test_a_very_tall_figure_is_split_or_refused():
    figure = page_figure([text(f"line {number}" + "\n" * 50) for number in range(100)] + [GRID])
    pages = poppler("pdftotext", figure, "-", "-").stdout.decode().split("\f")[:-1]
    assert len(pages) == math.ceil(figure.get_figheight() / 200) == 4 and "GRPO" in pages[-1]
    assert re.findall(r"line (\d+)", "".join(pages)) == [str(number) for number in range(100)]
    assert all(label.get_visible() for label in figure.texts)
    with pytest.raises(wb.UsageError, match=r"7 by 700 inches.*set\(turns=3\)"):
        figure_bytes(new_figure(7, 700), "png")
    with pytest.raises(wb.UsageError, match="too large for a PDF"):
        figure_bytes(new_figure(300, 2), "pdf")


def test_curves_show_what_their_means_leave_out():
    clean = {"step": 1, "success": 0.5, "episodes": 8, "excluded": 0, "cut_replies": 0.0}
    held_out = {"eval/reward": 2.0, "eval/n": 3, "eval/excluded": 1}
    assert [axes.get_title() for axes in curves([clean]).axes] == ["Success"]
    rows = [clean, clean | held_out | {"step": 2, "excluded": 4, "cut_replies": 0.1}]
    _, returns, left_out = curves(rows).axes
    assert returns.get_xlim() == left_out.get_xlim()
    assert returns.lines[0].get_xydata().tolist() == [[2, 2.0]]
    assert {line.get_label().strip(): list(line.get_ydata()) for line in left_out.lines} == {
        "episodes left out": [0, 0.5],
        "held-out episodes left out": [0.25],
        "replies cut": [0, 0.1],
    }


def test_a_run_looks_the_same_in_every_chart():
    runs = {"_a": [{"step": 1, "success": 0.1}], "b": [{"step": 1, "success": 0.2, "entropy": 1.0}]}
    success, entropy = page_figure(curve_charts(runs, step=1)).axes
    assert [label.get_text().strip() for label in success.get_legend().get_texts()] == ["_a", "b"]
    looks = [(line.get_color(), line.get_linestyle()) for line in (*success.lines[:2], entropy.lines[0])]
    assert looks[0] != looks[1] == looks[2]
    assert list(entropy.lines[-1].get_xdata()) == [1, 1]


def test_a_heat_map_has_its_names_and_a_key():
    table = pd.DataFrame({"a": [0.001, None], "b": [0.999, 1]}, dtype="Float64").rename_axis(index="trained on")
    view = wb.views.heat_map(table)
    assert [label.get_text() for label in view.figure().axes[0].texts] == ["0.1%", ">99%", "", "100%"]
    for page in (view.html(), " ".join(svg_lines(view.figure()))):
        assert all(words in page for words in ("rows: trained on", "Key:", "75%", "A grey cell has no value."))
