"""Assembly of the templates, the script, the gallery data and the thumbnails into one HTML file."""

import base64
import gzip
import hashlib
import re
from collections import Counter
from functools import partial
from graphlib import TopologicalSorter
from importlib.resources import files
from itertools import accumulate
from operator import itemgetter
from typing import NamedTuple

import msgspec
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from msgspec.structs import replace

from ...gates.result import Status
from ...utils.formatting import escape_lines, format_count
from .. import tables
from ..failures import format_message
from ..gallery_schema import MAX_LABEL_ISSUE_ROWS, AnnotatedImage, Annotation, Gallery, Pane, get_budget, limit_images
from ..schema import EvaluationSummary, SessionResults, get_gallery_id
from . import links

MAX_BYTES = 14_500_000  # Thumbnails are dropped to meet this limit, but not below `MIN_THUMBNAIL_BYTES`.
MIN_THUMBNAIL_BYTES = 2_000_000
MAX_GATES = 1_000
MAX_INDEXED_IMAGES = 500_000  # Over all evaluations.
MAX_CARDS, MAX_PANE_SHAPES, MAX_CAPTIONS = 4, 60, 6  # Of a gallery's static cards.
STATUS_ORDER = (Status.FAILED, Status.XFAILED, Status.ACCEPTED, Status.PASSED)
_IMPORT_PATTERN = re.compile(r'^import .* from "\./(.+)";\n', re.MULTILINE)


class StaticShape(NamedTuple):
    annotation: Annotation
    number: int | None  # Of the caption of its object.
    is_context: bool

    @property
    def path(self) -> str:
        x1, y1, x2, y2 = self.annotation.box
        return self.annotation.outline or f"M{x1} {y1}H{x2}V{y2}H{x1}Z"


class StaticCard:
    """An image that is shown without scripts, which some CI artifact viewers block."""

    def __init__(self, image: AnnotatedImage) -> None:
        selected = [annotation for annotation in image.annotations if annotation.is_selected_by_default]
        self.image = image
        self.captions, self.omitted_caption_count = selected[:MAX_CAPTIONS], len(selected[MAX_CAPTIONS:])
        self._selected_ids = {annotation.object_id for annotation in selected} - {None}

    def select_shapes(self, pane: Pane) -> list[StaticShape]:
        shapes = []
        for annotation in pane.annotations:
            is_linked = not annotation.is_selected_by_default and annotation.object_id in self._selected_ids
            numbers = (
                number
                for number, caption in enumerate(self.captions, 1)
                if caption is annotation or (is_linked and annotation.object_id == caption.object_id)
            )
            is_context = not (annotation.is_selected_by_default or is_linked)
            shapes.append(StaticShape(annotation, next(numbers, None), is_context))
        return sorted(shapes, key=lambda shape: (shape.number is None, shape.is_context))[:MAX_PANE_SHAPES]


def render_html(results: SessionResults) -> str:
    panels = _assign_panels(results.galleries)
    payload = _encode_payload(panels, results.summaries)
    thumbnails = _limit_thumbnails(MAX_BYTES, panels, results.thumbnails)
    page = _render_page(results, panels, payload, thumbnails)
    excess_bytes = len(page.encode()) - MAX_BYTES
    if excess_bytes <= 0:
        return page
    thumbnail_bytes = max(sum(map(len, thumbnails.values())) - excess_bytes, MIN_THUMBNAIL_BYTES)
    return _render_page(results, panels, payload, _limit_thumbnails(thumbnail_bytes, panels, thumbnails))


def _render_page(results: SessionResults, panels: dict[str, Gallery], payload: str, thumbnails: dict[str, str]) -> str:
    environment = Environment(
        loader=PackageLoader(__package__),
        extensions=["jinja2.ext.do"],
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_escape_output,
    )
    # Imported macros can read only globals.
    environment.globals.update(results=results, thumbnails=thumbnails, MAX_LABEL_ISSUE_ROWS=MAX_LABEL_ISSUE_ROWS)
    environment.globals["galleries"] = {gallery.id: gallery for gallery in panels.values()}
    environment.globals["panel_ids"] = {gallery.id: panel_id for panel_id, gallery in panels.items()}
    environment.globals.update(tables=tables, links=links, partial=partial, build_static_cards=_build_static_cards)
    environment.globals.update(format_count=format_count, format_message=format_message, get_gallery_id=get_gallery_id)
    gate_rows = sorted(tables.build_gate_rows(results), key=lambda row: STATUS_ORDER.index(row.result.status))
    script = _bundle_script()
    return environment.get_template("report.html").render(
        evaluations=[summary for summary in results.summaries if summary.clean_id is None],
        gate_rows=gate_rows[:MAX_GATES],
        omitted_gate_count=len(gate_rows[MAX_GATES:]),
        crops={crop.key: crop for gallery in panels.values() for image in gallery.images for crop in image.crops},
        payload=Markup(payload),
        style=Markup((files(__package__) / "templates/report.css").read_text("utf-8")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _escape_output(value: object) -> object:
    return value if isinstance(value, Markup) or not isinstance(value, str) else escape_lines(value)


def _build_static_cards(gallery: Gallery) -> list[StaticCard]:
    return [StaticCard(image) for image in gallery.images[:MAX_CARDS] if image.thumbnail_cost]


def _assign_panels(galleries: list[Gallery]) -> dict[str, Gallery]:
    """Limit the `galleries` of all processes as a single process would, and key them by element id, like "gate-2"."""
    counts, panels = Counter[str](), {}
    for gallery in galleries:
        if budget := get_budget(gallery.type, counts[gallery.type]):
            counts[gallery.type] += 1
            images = list(limit_images(gallery.images, budget))
            panels[f"{gallery.type}-{counts[gallery.type]}"] = replace(gallery, images=images)
    return panels


def _limit_thumbnails(max_bytes: int, panels: dict[str, Gallery], thumbnails: dict[str, str]) -> dict[str, str]:
    """Select `thumbnails` up to `max_bytes`, round-robin over `panels`, so that each keeps its first ones."""
    ranked = sorted((pair for gallery in panels.values() for pair in enumerate(gallery.images)), key=itemgetter(0))
    keys = dict.fromkeys(key for _, image in ranked for key in image.thumbnail_keys if key in thumbnails)
    sizes = accumulate(len(thumbnails[key]) for key in keys)
    return {key: thumbnails[key] for key, size in zip(keys, sizes, strict=True) if size <= max_bytes}


def _encode_payload(panels: dict[str, Gallery], summaries: list[EvaluationSummary]) -> str:
    """Return the galleries and the search index of each evaluation as gzipped JSON in base64."""
    panel_ids = {gallery.id: panel_id for panel_id, gallery in panels.items()}
    name_lists: dict[tuple[str, ...], int] = {}  # Evaluations of the same dataset share one list.
    indexes, indexed_count = {}, 0
    for summary in summaries:
        if summary.id in panel_ids and indexed_count < MAX_INDEXED_IMAGES:
            indexed_count += len(summary.images)
            indexes[panel_ids[summary.id]] = {
                "name_list": name_lists.setdefault(tuple(row.name for row in summary.images), len(name_lists)),
                "tp": [row.tp for row in summary.images],
                "fp": [row.fp for row in summary.images],
                "fn": [row.fn for row in summary.images],
            }
    data = msgspec.json.encode({"galleries": panels, "indexes": indexes, "name_lists": list(name_lists)})
    return base64.b64encode(gzip.compress(data, compresslevel=4, mtime=0)).decode()


def _bundle_script() -> str:
    """Concatenate the modules in script/ in dependency order, because a single file cannot load others."""
    # They share one scope, so their top-level names must differ. Each import statement must fit on one line.
    paths = sorted((files(__package__) / "script").iterdir(), key=lambda path: path.name)
    sources = {path.name: path.read_text("utf-8") for path in paths if path.name.endswith(".js")}
    dependencies = {name: _IMPORT_PATTERN.findall(source) for name, source in sources.items()}
    return "\n".join(_IMPORT_PATTERN.sub("", sources[name]) for name in TopologicalSorter(dependencies).static_order())
