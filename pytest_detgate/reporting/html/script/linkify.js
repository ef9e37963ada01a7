// Links for the image names in a failure message.

import { formatHash } from "./router.js";
import { createHtml } from "./utils.js";

/** Link each image name in the `message` element to the first of `galleries` that contains the image. */
export function linkifyImageNames(message, galleries) {
  const text = message.textContent;
  const panelIds = new Map();
  for (const gallery of galleries.toReversed()) {
    for (const name of [...gallery.imagesByName.keys(), ...gallery.searchIndex.map((entry) => entry.name)]) {
      if (text.includes(name)) panelIds.set(name, gallery.element.id);
    }
  }
  if (!panelIds.size) return;
  const longestFirst = [...panelIds.keys()].sort((a, b) => b.length - a.length);
  const pattern = longestFirst.map((name) => name.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")).join("|");
  // Splitting on a capture group puts the names at the odd indices.
  const parts = text.split(new RegExp(`(?<=^|\\s)(${pattern})(?=$|[\\s,:;])`));
  const createLink = (image) => createHtml("a", { href: formatHash({ panel: panelIds.get(image), image }) }, image);
  message.replaceChildren(...parts.map((part, index) => (index % 2 ? createLink(part) : part)));
}
