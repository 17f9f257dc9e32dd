"""Read a view's blocks, as they stand before a reader opens any fold."""

from agentrl_wb.core.pages.blocks import Bubble, Columns, Fold, Section, Table, Text


def _walk(blocks):
    for block in blocks:
        yield block
        match block:
            case Section():
                yield from _walk(block.blocks)
            case Columns():
                yield from _walk(inner for column in block.columns for inner in column)
            case Fold():
                yield from _walk([block.summary, *(block.body() if block.open else ())])
            case Table():
                yield from (cell for row in block.rows for cell in row.cells)
            case Bubble():
                yield block.text


def blocks_in(view, kind):
    return [block for block in _walk(view._blocks()) if isinstance(block, kind)]


def words_in(view):
    return "\n".join(map(str, blocks_in(view, Text)))
