// Filtering of objects and images by the view state. Annotations and group counts share their filterable fields.

import { sum } from "./utils.js";

const ALL_KINDS = "all";
const TRUE_POSITIVE = "true positive";

function matchesFilter(state, object) {
  if (state.class && object.cls !== state.class) return false;
  if (state.cell) return object.cell === state.cell;
  if (state.cause) {
    const matchesSecondary = !state.primary && object.secondary_cause === state.cause;
    if (object.cause !== state.cause && !matchesSecondary) return false;
  }
  if (!state.kind) return object.kind !== TRUE_POSITIVE;
  return state.kind === ALL_KINDS || state.kind.split(",").includes(object.kind);
}

/** Count the objects that match `state` in the whole dataset, including those that the report does not draw. */
export function countMatches(state, groups) {
  return sum(groups.filter((group) => matchesFilter(state, group)).map((group) => group.count));
}

export function hasObjectFilter(state) {
  return Boolean(state.class || state.kind || state.cause || state.cell);
}

export function matchesSearch(state, name) {
  return name.toLowerCase().includes((state.name ?? "").trim().toLowerCase());
}

export function selectAnnotations(state, image) {
  const annotations = image.panes.flatMap((pane) => pane.annotations);
  return annotations.filter((annotation) => annotation.is_listed && matchesFilter(state, annotation));
}

/** Return the options of the Show menu, each as { text, filter }. */
export function listKindOptions(groups) {
  const kinds = [...new Set(groups.map((group) => group.kind))];
  const hasTruePositives = kinds.includes(TRUE_POSITIVE);
  const options = [{ text: hasTruePositives ? "errors" : "all", filter: {} }];
  for (const kind of kinds) {
    options.push({ text: kind, filter: { kind } });
    const causes = groups.filter((group) => group.kind === kind)
      .flatMap((group) => [group.cause, group.secondary_cause]);
    for (const cause of [...new Set(causes)].filter(Boolean).sort()) {
      options.push({ text: `${kind}: ${cause}`, filter: { kind, cause } });
    }
  }
  if (hasTruePositives) options.push({ text: "all", filter: { kind: ALL_KINDS } });
  return options;
}
