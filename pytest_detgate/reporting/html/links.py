"""The link targets of table cells, as the URL fragments that script/router.js parses.

Each `link_*_cell` function takes a row name (None for the total) and a column heading (None for the first column).
"""

from urllib.parse import urlencode

from ..gallery_schema import TRUE_POSITIVE

# Heading -> the kinds of object that its link shows. The row name links to the gallery's default filter.
COLUMN_KINDS: dict[str | None, str | None] = {
    None: None,
    "labels": f"{TRUE_POSITIVE},miss",
    "detections": f"{TRUE_POSITIVE},false positive,detection",
    "tp": TRUE_POSITIVE,
    **dict.fromkeys(["fp", "prec.", "precision"], "false positive"),
    **dict.fromkeys(["fn", "recall"], "miss"),
}
CURVE_COLUMNS = ("F1", "mAP50", "mAP")


def format_fragment(panel_id: str | None, cls: str | None = None, **filters: str | None) -> str | None:
    """Return the link to a panel, or None if `panel_id` is None because the report has no such gallery."""
    if not panel_id:
        return None
    query = urlencode({name: value for name, value in {"class": cls, **filters}.items() if value})
    return f"#{panel_id}?{query}" if query else f"#{panel_id}"


def link_class_cell(panel_id: str | None, cls: str | None, heading: str | None) -> str | None:
    if panel_id and heading in CURVE_COLUMNS:
        return format_fragment(f"{panel_id}-curves", cls)
    return format_fragment(panel_id, cls, kind=COLUMN_KINDS[heading]) if heading in COLUMN_KINDS else None


def link_change_cell(panel_id: str | None, cls: str | None, heading: str | None) -> str | None:
    return format_fragment(panel_id, cls)


def link_image_cell(panel_id: str | None, image: str | None, heading: str | None) -> str | None:
    return format_fragment(panel_id, kind=COLUMN_KINDS[heading], image=image) if heading in COLUMN_KINDS else None


def link_condition_cell(panel_ids: dict[str | None, str | None], name: str | None, heading: str | None) -> str | None:
    return format_fragment(panel_ids.get(name), kind=COLUMN_KINDS.get(heading))
