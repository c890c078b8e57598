"""report.html, and the pictures from it that summary.md shows."""

from __future__ import annotations

import sys

from polars.exceptions import PanicException

from ranktrace.publish.published import Published
from ranktrace.publish.report import (
    activity,
    bandwidth,
    compared,
    failures,
    findings,
    lab,
    record,
    stacks,
    topology,
    waits,
)
from ranktrace.publish.report.blocks import Block, Figure, Note, Section
from ranktrace.publish.report.page import Part, render_page

# Each with its anchor and heading. One that yields nothing is left out.
SECTIONS: tuple[tuple[str, str, Section], ...] = (
    ("failed", "Failed runs and checks", record.failed),
    ("stopped", "Where ranks stopped", failures.stops),
    ("stacks", stacks.HEADING, stacks.section),
    ("comparison", "Comparison", compared.comparison),
    ("ranking", "Ranking", compared.ranking),
    ("bandwidth", "Bandwidth and latency", bandwidth.curves),
    ("waits", "Waiting", waits.heat_maps),
    ("breakdown", "Time breakdown", activity.breakdown),
    ("stages", "Resources by stage", activity.stages),
    ("topology", "Topology", topology.rings_and_links),
    ("choices", "NCCL's choices", bandwidth.choices),
    ("overhead", "Cost of observing", compared.overhead),
    ("evidence", "Evidence", findings.evidence),
    ("checks", "Checks", record.checks),
    ("missing", "Not available", record.not_available),
    ("versions", "Runs and versions", record.runs_and_versions),
)
# The lab's jobs fail on purpose: what counts is whether they were diagnosed.
_LAB_SECTIONS = (("scorecard", "Scorecard", lab.scorecard), SECTIONS[-1])
# With the text, this keeps the page under 5 MB even where every section is at its largest.
_MOST_FIGURE_CHARACTERS = 3_500_000


def write_report(published: Published) -> None:
    is_lab = bool(published.rows("scorecard"))
    parts = [
        Part(anchor, heading, blocks)
        for anchor, heading, section in (_LAB_SECTIONS if is_lab else SECTIONS)
        if (blocks := _build(published, heading, section))
    ]
    for block in (block for part in parts for block in part.blocks):
        if isinstance(block, Figure) and block.file:
            path = published.folder / "plots" / f"{block.file}.svg"
            path.parent.mkdir(exist_ok=True)
            path.write_text(block.drawing.as_file(), encoding="utf-8")
            published.plots[block.file] = f"{block.drawing.title}. {block.takeaway}"
    _shed_figures(parts)
    page = render_page(published, parts, with_findings=not is_lab)
    (published.folder / "report.html").write_text(page, encoding="utf-8")


def _shed_figures(parts: list[Part]) -> None:
    """The largest go first, but never the first picture of a section."""
    figures = [
        (len(block.drawing.markup), block.drawing.title, part.blocks, at)
        for part in parts
        for at, block in enumerate(part.blocks)
        if isinstance(block, Figure)
    ]
    excess = sum(size for size, *_ in figures) - _MOST_FIGURE_CHARACTERS
    for size, title, blocks, at in sorted(figures, key=lambda figure: -figure[0]):
        if excess > 0 and at > 0:
            blocks[at] = Note(f"“{title}” is left out, to keep this page small.")
            excess -= size


def _build(published: Published, heading: str, section: Section) -> list[Block]:
    """The evidence can have cost hours of GPU time, so no picture may keep it from the reader."""
    blocks: list[Block] = []
    try:
        for block in section(published):
            blocks.append(block)
    except (Exception, PanicException) as error:
        # The error's own words can hold a private path, so they go to the terminal alone.
        print(
            f"ranktrace: warning: `{heading}` in report.html could not be drawn ({error!r}). "
            "The tables are whole. Please report this as a bug.",
            file=sys.stderr,
        )
        blocks.append(Note("This could not be drawn, by a bug in ranktrace. The tables are whole."))
    return blocks
