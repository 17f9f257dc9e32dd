"""Read a credit map or a reward lab, as a reader would."""

import html
import re

from agentrl_wb.core.pages.blocks import Columns, Grid, Section, Table, Text, Toolbar


def flat(blocks):
    for block in blocks:
        if isinstance(block, Columns):
            for column in block.columns:
                yield from flat(column)
        elif isinstance(block, Section):
            yield from flat(block.blocks)
        else:
            yield block


def blocks_of(view, kind):
    return [block for block in flat(view._blocks()) if isinstance(block, kind)]


def grids(view):
    return {grid.title: grid for grid in blocks_of(view, Grid)}


def words(view):
    return "\n".join(map(str, blocks_of(view, Text)))


def action_spans(view):
    (table,) = blocks_of(view, Table)
    return [span for row in table.rows for span in row.cells[-1].spans if span.sets]


def press(view, label):
    (button,) = [item for toolbar in blocks_of(view, Toolbar) for item in toolbar.buttons if item.label.endswith(label)]
    return view.set(**button.sets)


def html_cells(view, title):
    """The texts of the cells in the table after `title`, row by row, without the names of rows and columns."""
    table = view.html().split(f">{title}</span>")[1].split("</table>")[0]
    rows = [re.findall("<td[^>]*>(.*?)</td>", row)[1:] for row in table.split("<tr")[2:]]
    return [list(map(html.unescape, row)) for row in rows]
