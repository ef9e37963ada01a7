// Layout of the text tags next to boxes. A tag that would overlap another is omitted at the current zoom level.

import { clamp, createSvg } from "./utils.js";

const TAG_HEIGHT = 13; // Screen pixels.

const measuringContext = document.createElement("canvas").getContext("2d");
measuringContext.font = `700 ${TAG_HEIGHT}px system-ui, sans-serif`;

export function hasOverlap(a, b) {
  return a[0] < b[2] && b[0] < a[2] && a[1] < b[3] && b[1] < a[3];
}

/** Create tags for `entries` of [annotation, text], in priority order. `scale` is screen pixels per image pixel. */
export function layOutTags(entries, viewport, scale) {
  const fontSize = TAG_HEIGHT / scale;
  const margin = fontSize / 3;
  const occupied = [];
  const tags = [];
  for (const [{ box, kind }, text] of entries.filter(([, text]) => text)) {
    const width = measuringContext.measureText(text).width / scale;
    const x = clamp(box[0], viewport[0] + margin, viewport[2] - width - margin);
    const getBounds = (y) => [x - margin, y - fontSize, x + width + margin, y + margin];
    const [above, below, inside] = [box[1] - margin, box[3] + fontSize, Math.max(box[1], viewport[1]) + fontSize];
    const visible = [above, below].filter((y) => y - fontSize >= viewport[1] && y <= viewport[3]);
    const y = (visible.length ? visible : [inside])
      .find((y) => !occupied.some((bounds) => hasOverlap(getBounds(y), bounds)));
    if (y === undefined) continue;
    occupied.push(getBounds(y));
    tags.push(createSvg("text", { x, y, "font-size": fontSize, "data-kind": kind }, text));
  }
  return tags;
}
