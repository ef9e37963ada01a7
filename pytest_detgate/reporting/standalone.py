"""HTML output of a single `Report`, for scripts and notebooks."""

from html import escape
from pathlib import Path

from ..evaluation.evaluation import Evaluation
from ..metrics.dataframes import build_per_class_frame, build_per_image_frame
from ..metrics.view import MetricView
from .schema import SessionResults
from .summary import compute_evaluation_id, summarize_evaluation
from .tables import MAX_WORST_IMAGES
from .writers import write_report


def write_html_report(evaluation: Evaluation, path: Path) -> None:
    from .html.builder import GalleryBuilder

    summary, builder = summarize_evaluation(evaluation, compute_evaluation_id(evaluation)), GalleryBuilder()
    builder.add_evaluation(evaluation, summary)
    galleries, thumbnails = builder.build_pending(test_index=0)
    write_report("html", path, SessionResults(summaries=[summary], galleries=galleries, thumbnails=thumbnails))


def render_notebook_html(view: MetricView) -> str:
    info, images = view.info, build_per_image_frame(view)
    error_counts = (images["fp"] + images["fn"]).sort_values(ascending=False, kind="stable")
    worst_images = images.loc[error_counts.index[:MAX_WORST_IMAGES]]
    title = ", ".join(filter(None, [f"{info.model} on {info.dataset.title}", view.scope]))
    conf = info.operating_point.format_conf(view.class_names)
    thresholds = f"{conf}, {view.similarity_name} >= {info.operating_point.iou:g}"
    notes = "".join(f"<p>Note: {escape(note)}</p>" for note in info.notes)
    class_table = build_per_class_frame(view).to_html(na_rep="", float_format="{:.3f}".format)
    image_table = f"<p>The worst {len(worst_images)} of {len(images):,} images</p>{worst_images.to_html(index=False)}"
    return f"<p><b>{escape(title)}</b> [{escape(thresholds)}]</p>{notes}{class_table}{image_table}"
