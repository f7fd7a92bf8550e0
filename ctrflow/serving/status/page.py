"""Filling in the status page's template. Jinja escapes every value, so users' text stays text."""

import time
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ctrflow import __version__
from ctrflow.bundle.format.manifest import Manifest
from ctrflow.data.splitting.stage import SplitSummary
from ctrflow.serving.observability.traffic import Counts, Traffic, milliseconds
from ctrflow.serving.status import plots
from ctrflow.serving.status.attention import find_items
from ctrflow.serving.status.exchange import SPANS
from ctrflow.serving.status.facts import Facts
from ctrflow.serving.status.links import Links
from ctrflow.serving.status.traffic_plots import make_plots, short_count
from ctrflow.wording import length_of_time, moment, percent, sentence

_templates = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals["frame"] = plots
_templates.filters |= {
    "moment": moment,
    "ago": lambda when: f"{length_of_time(max(time.time() - when.timestamp(), 0))} ago",
    "sentence": lambda clause: sentence(str(clause)),
    "milliseconds": milliseconds,
    "thousands": "{:,}".format,
    "short_count": short_count,
    "percent": percent,
}


@lru_cache(1)
def _training_data(bundle: Path) -> SplitSummary:
    return Manifest.read(bundle).data


def render_page(facts: Facts, links: Links, span_name: str, intervals: Mapping[int, Counts]) -> str:
    """Returns the page as HTML. `intervals` has the counts of the span `span_name`, by their starts."""
    span = SPANS[span_name]
    start = datetime.fromtimestamp(span.start(facts.now.timestamp()), UTC)
    data = _training_data(facts.serving.champion.folder) if facts.serving else None
    return _templates.get_template("status.html").render(
        facts=facts,
        registered=facts.registered,
        links=links,
        items=find_items(facts, links),
        trained_through=data and data.trained_through,
        has_times=bool(data and data.time),
        spans=SPANS,
        span_name=span_name,
        traffic=Traffic.of(Counts.total(intervals.values()), start, facts.now),
        plots=make_plots(facts, span, intervals),
        release=__version__,
    )
