// The full-window image dialog.

import { selectAnnotations } from "./filter.js";
import { hasThumbnail, ImageRenderer } from "./renderer.js";
import { navigate } from "./router.js";
import { createPartFinder, formatCount, formatInteger } from "./utils.js";
import { ZoomController } from "./zoom.js";

const ZOOM_STEP = 1.6;
const KEY_BINDINGS = {
  ArrowLeft: "previous",
  ArrowRight: "next",
  "+": "zoom-in",
  "=": "zoom-in",
  "-": "zoom-out",
  0: "fit",
  b: "boxes",
  Escape: "close",
};

export class Viewer {
  constructor(dialog) {
    Object.assign(this, { dialog, getPart: createPartFinder(dialog) });
    const actions = {
      previous: () => this.showAdjacentImage(-1),
      next: () => this.showAdjacentImage(1),
      "zoom-in": () => this.zoom.zoomBy(ZOOM_STEP),
      "zoom-out": () => this.zoom.zoomBy(1 / ZOOM_STEP),
      fit: () => this.zoom.reset(),
      boxes: () => this.toggleBoxes(),
      close: () => navigate({ ...this.state, image: "", object: "" }),
    };
    for (const [name, action] of Object.entries(actions)) this.getPart(name).addEventListener("click", action);
    // Listen on the document, because changing the image removes the focused caption.
    document.addEventListener("keydown", (event) => {
      if (!dialog.open || !KEY_BINDINGS[event.key] || event.altKey || event.ctrlKey || event.metaKey) return;
      event.preventDefault();
      actions[KEY_BINDINGS[event.key]]();
    });
    dialog.addEventListener("cancel", actions.close);
    addEventListener("resize", () => dialog.open && this.renderTags());
  }

  /** Show `image`. The previous and next buttons cycle through `images`. */
  open(state, image, images) {
    const renderer = new ImageRenderer(image, selectAnnotations(state, image));
    Object.assign(this, { state, images, renderer, index: images.indexOf(image) });
    this.getPart("name").textContent = image.name;
    this.getPart("position").textContent = `${formatInteger(this.index + 1)} of ${formatInteger(images.length)}`;
    this.getPart("notes").textContent = [...listImageNotes(image), image.metadata].filter(Boolean).join(" ");
    this.getPart("frames").replaceChildren(...renderer.createTitledFrames());
    const unnumbered = image.panes.toReversed()
      .flatMap((pane) => pane.annotations)
      .filter((annotation) => !renderer.numbers.has(annotation));
    const captions = [...renderer.primaryAnnotations, ...unnumbered].map((annotation) =>
      renderer.createCaption(annotation, () => this.zoom.zoomToBox(annotation.box, renderer.getPane(annotation)))
    );
    this.getPart("captions").replaceChildren(...captions);
    if (!this.dialog.open) this.dialog.showModal();
    this.zoom = new ZoomController(renderer.frames, image.panes, () => this.renderTags());
    renderer.frames.forEach((frame, index) => {
      frame.addEventListener("click", (event) => this.handleFrameClick(frame, image.panes[index], event));
    });
    const linkedButton = captions[state.object - 1]?.firstChild;
    linkedButton?.focus();
    linkedButton?.click();
  }

  close() {
    this.dialog.close();
  }

  showAdjacentImage(offset) {
    const image = this.images.at((this.index + offset) % this.images.length);
    navigate({ ...this.state, image: image.name, object: "" }, { replace: true });
  }

  toggleBoxes() {
    const isHidden = this.dialog.classList.toggle("hide-boxes");
    this.getPart("boxes").setAttribute("aria-pressed", !isHidden);
  }

  renderTags() {
    this.renderer.renderTags((annotation, isCrowded) => {
      const number = this.renderer.numbers.get(annotation);
      return (isCrowded ? [number] : [number, annotation.cls, annotation.score?.toFixed(2)]).filter(Boolean).join(" ");
    });
  }

  /** Highlight the smallest box under the pointer, and scroll to its caption. */
  handleFrameClick(frame, pane, event) {
    if (this.zoom.hasDragged) return;
    const point = this.zoom.toNormalizedPoint(frame, event);
    const [x, y] = [point.x * pane.width, point.y * pane.height];
    const getArea = ({ box }) => (box[2] - box[0]) * (box[3] - box[1]);
    const [annotation] = pane.annotations
      .filter(({ box }) => box[0] <= x && x <= box[2] && box[1] <= y && y <= box[3])
      .sort((a, b) => getArea(a) - getArea(b));
    this.renderer.highlight(annotation);
    this.getPart("captions").querySelector(".highlighted")?.scrollIntoView({ block: "nearest" });
  }
}

export function listImageNotes(image) {
  const notes = image.note ? [image.note] : [];
  if (!image.panes.every(hasThumbnail)) {
    notes.push("No thumbnail: the file is missing, or the report reached its size limit.");
  }
  if (image.omitted_count) notes.push(`${formatCount(image.omitted_count, "more object")} not drawn.`);
  return notes;
}
