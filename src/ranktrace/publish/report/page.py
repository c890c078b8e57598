"""Filling the page's template."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from ranktrace.publish.compared.wording import IS_COMPARED, IS_FAULT
from ranktrace.publish.markdown import counted
from ranktrace.publish.plots.canvas import FULL_WIDTH, shorten
from ranktrace.publish.published import Published
from ranktrace.publish.report.blocks import Block
from ranktrace.publish.report.findings import cards
from ranktrace.publish.verdict import failed_checks, failed_runs, verdict

_TEMPLATES = Path(__file__).parent / "templates"
_MOST_VALUES = 3


@dataclass(frozen=True)
class Part:
    anchor: str
    heading: str
    blocks: list[Block]


def render_page(published: Published, parts: Sequence[Part], *, with_findings: bool) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["split_code"] = re.compile(r"`([^`]+)`").split
    headline, qualification = verdict(published)
    headings = {part.anchor: part.heading for part in parts}
    shown = cards(published, headings) if with_findings else []
    return environment.get_template("report.html").render(
        manifest=published.manifest,
        headline=headline,
        qualification=qualification,
        tone=_tone(published, headline),
        facts=_facts(published),
        cards=shown,
        more_findings=len(published.findings) - len(shown) if with_findings else 0,
        parts=parts,
        full_width=FULL_WIDTH,
        style=(_TEMPLATES / "report.css").read_text(encoding="utf-8"),
    )


def _tone(published: Published, headline: str) -> str:
    if headline == "No problem found.":
        return "good"
    if published.rows("scorecard"):
        return "open"
    if published.rows("comparison"):
        verdicts = published.scan("comparison").filter(IS_FAULT | IS_COMPARED).collect()["verdict"]
        if "worse" in verdicts:
            return "bad"
        return "open" if "inconclusive" in verdicts or verdicts.is_empty() else "good"
    failed = published.findings or failed_runs(published) or failed_checks(published).height
    return "bad" if failed else "open"


def _facts(published: Published) -> list[str]:
    """What a colleague asks first: how large a job, on what, and when."""
    manifest = published.manifest
    observed = published.scan("facts").select("name", "value").drop_nulls().unique().collect()

    def known(name: str) -> list[str]:
        """The launcher's word for it, or else that of the files."""
        launched = {str(value) for run in manifest.runs if (value := getattr(run, name))}
        seen = launched or set(observed.filter(pl.col("name") == name)["value"])
        return sorted(seen, key=lambda value: (len(value), value))

    sizes = known("world_size")
    dates = sorted(run.date for run in manifest.runs if run.date)
    values = {
        "": manifest.hardware.get("gpu_name", []),
        "backend ": known("backend"),
        "NCCL ": manifest.versions.get("nccl", []),
        "torch ": manifest.versions.get("torch", []),
    }
    facts = [
        counted(len(manifest.runs), "run") if len(manifest.runs) > 1 else "",
        f"{', '.join(sizes)} rank{'s' * (sizes != ['1'])}" if sizes else "",
        *(
            name + ", ".join(seen[:_MOST_VALUES]) + ", …" * (len(seen) > _MOST_VALUES)
            for name, seen in values.items()
            if seen
        ),
        dates[0][:10] if dates else "",
    ]
    return [shorten(fact, 80) for fact in facts if fact]
