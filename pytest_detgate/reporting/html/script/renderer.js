// SVG rendering of one image with its annotations, and their captions.

import { hasOverlap, layOutTags } from "./tags.js";
import { createHtml, createSvg } from "./utils.js";

const CROWDED_THRESHOLD = 30; // Visible annotations in one pane.

export function hasThumbnail(pane) {
  return document.getElementById(pane.thumbnail) !== null;
}

/** Return the full-resolution crops that overlay the thumbnail of `pane`. */
function listCrops(pane) {
  const crops = document.querySelectorAll(`#thumbnails [data-crop-of="${pane.thumbnail}"]`);
  return [...crops].map((crop) => ({ id: crop.id, box: crop.dataset.box.split(" ").map(Number) }));
}

function createImageUse(id, [x1, y1, x2, y2]) {
  return createSvg("use", { href: `#${id}`, transform: `translate(${x1} ${y1}) scale(${x2 - x1} ${y2 - y1})` });
}

function createShape(annotation) {
  const [x1, y1, x2, y2] = annotation.box;
  const d = annotation.outline ?? `M${x1} ${y1}H${x2}V${y2}H${x1}Z`;
  const paths = [createSvg("path", { class: "halo", d }), createSvg("path", { d })];
  return createSvg("g", { "data-kind": annotation.kind }, ...paths);
}

function describeAnnotation({ cls, kind, detail, score }) {
  const details = [detail, score !== undefined && `score ${score.toFixed(2)}`].filter(Boolean);
  return [createHtml("b", {}, cls), ` ${kind}`, details.length ? `: ${details.join(", ")}` : ""];
}

/** Return whether a box fits in a crop. A box may extend past the image border, so only its center must be inside. */
function isBoxInCrop([x1, y1, x2, y2], [left, top, right, bottom]) {
  const [x, y] = [(x1 + x2) / 2, (y1 + y2) / 2];
  return left <= x && x <= right && top <= y && y <= bottom && Math.max(x2 - x1, y2 - y1) <= right - left;
}

function computeCenterDistance(a, b) {
  return Math.hypot(a[0] + a[2] - b[0] - b[2], a[1] + a[3] - b[1] - b[3]) / 2;
}

export class ImageRenderer {
  /** Number the `selected` annotations, which match the filter. Annotations with one `object_id` share a number. */
  constructor(image, selected) {
    this.image = image;
    this.numbers = new Map();
    this.annotationsByObjectId = new Map();
    this.shapes = new Map();
    this.captions = new Map();
    this.getTagText = () => "";
    for (const annotation of image.panes.flatMap((pane) => pane.annotations)) {
      const objectId = annotation.object_id;
      if (objectId === undefined) continue;
      this.annotationsByObjectId.set(objectId, [...(this.annotationsByObjectId.get(objectId) ?? []), annotation]);
    }
    this.primaryAnnotations = []; // The first selected annotation of each object.
    for (const annotation of selected) {
      if (this.numbers.has(annotation)) continue;
      this.primaryAnnotations.push(annotation);
      for (const linked of this.getLinked(annotation)) this.numbers.set(linked, this.primaryAnnotations.length);
    }
    this.frames = image.panes.map((pane) => this.createFrame(pane));
  }

  /** Return all annotations of the same object, including `annotation`. */
  getLinked(annotation) {
    return this.annotationsByObjectId.get(annotation.object_id) ?? [annotation];
  }

  getPane(annotation) {
    return this.image.panes.find((pane) => pane.annotations.includes(annotation));
  }

  createFrame(pane) {
    const { width, height } = pane;
    const frame = createSvg("svg", { class: "frame", viewBox: `0 0 ${width} ${height}`, "aria-hidden": true });
    frame.append(createSvg("rect", { class: "background", width, height }));
    if (hasThumbnail(pane)) {
      frame.append(createImageUse(pane.thumbnail, [0, 0, width, height]));
      frame.append(...listCrops(pane).map((crop) => createImageUse(crop.id, crop.box)));
    }
    const selectedLast = pane.annotations.toSorted((a, b) => this.numbers.has(a) - this.numbers.has(b));
    for (const annotation of selectedLast) {
      const shape = createShape(annotation);
      shape.classList.toggle("context", !this.numbers.has(annotation));
      this.shapes.set(annotation, shape);
      frame.append(shape);
    }
    frame.append(createSvg("g", { class: "tags" }));
    return frame;
  }

  createTitledFrames() {
    return this.image.panes.map(({ title }, index) =>
      createHtml("span", {}, title && createHtml("b", { title }, title), this.frames[index])
    );
  }

  /** Draw `getTagText(annotation, isCrowded)` next to each visible box, or only next to the highlighted ones. */
  renderTags(getTagText) {
    this.getTagText = getTagText;
    this.image.panes.forEach((pane, index) => {
      const frame = this.frames[index];
      const { x, y, width, height } = frame.viewBox.baseVal;
      const screenRect = frame.getBoundingClientRect();
      const scale = Math.min(screenRect.width / width, screenRect.height / height);
      // If the frame's aspect ratio differs from the image's, the visible area is larger than the view box.
      const [padX, padY] = [(screenRect.width / scale - width) / 2, (screenRect.height / scale - height) / 2];
      const viewport = [x - padX, y - padY, x + width + padX, y + height + padY];
      const getRank = (annotation) => this.numbers.get(annotation) ?? Number.MAX_VALUE;
      const visible = pane.annotations
        .filter((annotation) => hasOverlap(annotation.box, viewport))
        .filter((annotation) => !this.highlighted || this.highlighted.includes(annotation))
        .sort((a, b) => getRank(a) - getRank(b));
      const isCrowded = visible.length > CROWDED_THRESHOLD;
      const entries = visible.map((annotation) => [annotation, getTagText(annotation, isCrowded)]);
      frame.lastChild.replaceChildren(...(scale ? layOutTags(entries, viewport, scale) : []));
    });
  }

  /** Dim every box except those of `annotation`'s object. Clear the highlight if `annotation` is null. */
  highlight(annotation) {
    const toggleHighlight = (isHighlighted) => {
      for (const linked of this.highlighted ?? []) {
        this.shapes.get(linked).classList.toggle("highlighted", isHighlighted);
        this.captions.get(linked)?.classList.toggle("highlighted", isHighlighted);
      }
    };
    toggleHighlight(false);
    this.highlighted = annotation && this.getLinked(annotation);
    toggleHighlight(true);
    for (const frame of this.frames) frame.classList.toggle("has-highlight", Boolean(annotation));
    this.renderTags(this.getTagText);
  }

  /** Return a full-resolution view of `annotation`, or null if the report has no crop that shows it. */
  createCropView(annotation) {
    const [crop] = listCrops(this.getPane(annotation))
      .filter(({ box }) => isBoxInCrop(annotation.box, box))
      .sort((a, b) => computeCenterDistance(a.box, annotation.box) - computeCenterDistance(b.box, annotation.box));
    if (!crop) return null;
    const [x1, y1, x2, y2] = crop.box;
    const attributes = { class: "crop", viewBox: `${x1} ${y1} ${x2 - x1} ${y2 - y1}`, "aria-hidden": true };
    return createSvg("svg", attributes, createImageUse(crop.id, crop.box), createShape(annotation));
  }

  /** Create a list item that highlights its box on hover or focus. `brief` omits linked annotations in its pane. */
  createCaption(annotation, click, { brief = false } = {}) {
    const pane = this.getPane(annotation);
    const number = this.numbers.get(annotation);
    const others = this.getLinked(annotation)
      .filter((other) => number && other !== annotation && (!brief || this.getPane(other) !== pane));
    const formatPanePrefix = ({ title }) => title && `${title}: `;
    const prefix = (!number || pane !== this.image.panes.at(-1)) && formatPanePrefix(pane);
    const otherLines = others.map((other) =>
      createHtml("small", {}, formatPanePrefix(this.getPane(other)), ...describeAnnotation(other))
    );
    const onEnter = () => this.highlight(annotation);
    const onLeave = () => this.highlight(null);
    const button = createHtml(
      "button",
      { type: "button", pointerenter: onEnter, focus: onEnter, pointerleave: onLeave, blur: onLeave, click },
      createHtml("i", { "data-kind": annotation.kind }, String(number ?? "")),
      createHtml("span", {}, prefix, ...describeAnnotation(annotation), ...otherLines),
      number && this.createCropView(annotation),
    );
    const item = createHtml("li", {}, button);
    this.captions.set(annotation, item);
    return item;
  }
}
