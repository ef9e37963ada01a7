// Gallery cards, one for each image.

import { hasThumbnail, ImageRenderer } from "./renderer.js";
import { navigate } from "./router.js";
import { createHtml, formatCount, formatInteger } from "./utils.js";
import { listImageNotes } from "./viewer.js";

const MAX_CARD_CAPTIONS = 4;

// Tags have a fixed screen size, so they are laid out again whenever a card is first measured or is resized.
const cardRenderers = new WeakMap();
const cardResizeObserver = new ResizeObserver((entries) => {
  for (const { target } of entries) {
    if (!target.isConnected) {
      cardResizeObserver.unobserve(target);
      continue;
    }
    const renderer = cardRenderers.get(target);
    renderer.renderTags((annotation) => {
      const number = renderer.numbers.get(annotation);
      return number <= MAX_CARD_CAPTIONS ? String(number) : "";
    });
  }
});

export function createCard(state, image, selected) {
  const renderer = new ImageRenderer(image, selected);
  const openViewer = (object) => navigate({ ...state, image: image.name, object });
  const attributes = { type: "button", class: "frames", "aria-label": `Enlarge ${image.name}` };
  const frames = createHtml("button", { ...attributes, click: () => openViewer("") }, ...renderer.createTitledFrames());
  frames.hidden = image.panes.every((pane) => !pane.annotations.length && !hasThumbnail(pane));
  cardRenderers.set(frames, renderer);
  cardResizeObserver.observe(frames);
  const captions = renderer.primaryAnnotations
    .slice(0, MAX_CARD_CAPTIONS)
    .map((annotation, index) => renderer.createCaption(annotation, () => openViewer(index + 1), { brief: true }));
  const omittedCount = renderer.primaryAnnotations.length - captions.length;
  const notes = listImageNotes(image);
  if (omittedCount) notes.unshift(`and ${formatInteger(omittedCount)} more.`);
  return createHtml("figure", { class: "card" }, frames, createFigcaption(image.name, captions, notes.join(" ")));
}

/** Create a text-only card for a search result whose annotations exceeded the report's size budget. */
export function createPlaceholderCard({ name, tp, fp, fn }) {
  const counts = [formatCount(tp, "true positive"), `${formatInteger(fn)} missed`, formatCount(fp, "false positive")];
  const note = `${counts.join(", ")}. Not drawn: the report reached its size limit.`;
  return createHtml("figure", { class: "card placeholder" }, createFigcaption(name, [], note));
}

function createFigcaption(name, captions, note) {
  return createHtml(
    "figcaption",
    {},
    createHtml("code", {}, name),
    createHtml("ol", { class: "captions" }, ...captions),
    note && createHtml("p", { class: "muted" }, note),
  );
}
