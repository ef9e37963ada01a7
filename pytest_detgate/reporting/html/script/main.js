// Entry point: decodes the embedded data and renders the state in the URL. A panel is a gallery or a pair of plots.

import { CurvesPanel } from "./curves.js";
import { GalleryPanel } from "./gallery.js";
import { linkifyImageNames } from "./linkify.js";
import { formatHash, navigate, parseHash } from "./router.js";
import { Viewer } from "./viewer.js";

async function decodePayload(base64) {
  const binary = atob(base64);
  const bytes = new Uint8Array(binary.length).map((_, index) => binary.charCodeAt(index));
  return await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

const payload = await decodePayload(document.getElementById("data").textContent);
const viewer = new Viewer(document.querySelector("dialog"));
const panels = new Map();
const initializedDetails = new Set();

function getSearchIndex(panelId) {
  const columns = payload.indexes[panelId];
  if (!columns) return [];
  return payload.name_lists[columns.name_list].map((name, index) => (
    { name, tp: columns.tp[index], fp: columns.fp[index], fn: columns.fn[index] }
  ));
}

/** Return the panel `id`, if it exists. Panels are created lazily, because most gates stay collapsed. */
function getPanel(id) {
  const element = document.getElementById(id);
  if (!panels.has(id) && element?.matches(".panel")) {
    const { curvesOf } = element.dataset;
    const panel = curvesOf
      ? new CurvesPanel(element, payload.galleries[curvesOf].curves)
      : new GalleryPanel(element, payload.galleries[id], getSearchIndex(id));
    panel.render({ panel: id });
    panels.set(id, panel);
  }
  return panels.get(id);
}

function expandDetails(details) {
  details.open = true;
  if (initializedDetails.has(details)) return;
  initializedDetails.add(details);
  const panelId = details.querySelector(".panel")?.id;
  if (panelId) getPanel(panelId);
  const message = details.querySelector("pre");
  if (message) linkifyImageNames(message, [panelId, message.dataset.evaluation].map(getPanel).filter(Boolean));
}

function renderRoute() {
  const state = parseHash(location.hash);
  const details = document.getElementById(state.panel)?.closest("details");
  if (details) expandDetails(details);
  const activePanel = getPanel(state.panel);
  const { image: imageName, object: _object, ...filters } = state;
  const image = activePanel?.imagesByName?.get(imageName);
  if (imageName && !image) filters.name = imageName; // Fall back to the search for an image that is not drawn.
  for (const [id, panel] of panels) {
    const panelState = panel === activePanel ? filters : { panel: id };
    if (formatHash(panelState) !== formatHash(panel.state)) panel.render(panelState);
  }
  if (image) viewer.open(state, image, activePanel.getViewerSequence(image));
  else viewer.close();
}

function scrollToActivePanel() {
  const element = document.getElementById(parseHash(location.hash).panel);
  (element?.closest("details, section") ?? element)?.scrollIntoView();
}

addEventListener("routechange", renderRoute);
addEventListener("hashchange", ({ oldURL }) => {
  renderRoute();
  const wasViewerOpen = parseHash(new URL(oldURL).hash).image;
  if (!wasViewerOpen) scrollToActivePanel();
});
// The browser can also open a <details> element, for example during find-in-page.
document.addEventListener("toggle", ({ target }) => target.matches("details[open]") && expandDetails(target), true);
document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='#']");
  const details = event.target.closest("summary")?.parentElement;
  if (link && !event.ctrlKey && !event.metaKey && !event.shiftKey) {
    event.preventDefault();
    navigate(parseHash(link.hash));
    if (!viewer.dialog.open) scrollToActivePanel(); // Preserve the scroll position behind the viewer.
  } else if (details && !details.open && !link) {
    event.preventDefault();
    navigate({ panel: (details.querySelector(".panel") ?? details).id }, { replace: true });
  }
});

for (const element of document.querySelectorAll(".panel:not(details *)")) getPanel(element.id);
for (const details of document.querySelectorAll("details[open]")) expandDetails(details);
renderRoute();
scrollToActivePanel();
document.body.classList.add("ready");
