// The view state is stored in the URL fragment, as #panel?class=bolt&image=a.jpg, so that links and Back work.

export function parseHash(hash) {
  const [panel, query] = hash.slice(1).split("?");
  return { ...Object.fromEntries(new URLSearchParams(query)), panel };
}

export function formatHash({ panel, ...params }) {
  const query = new URLSearchParams(Object.entries(params).filter(([, value]) => value)).toString();
  return query ? `#${panel}?${query}` : `#${panel}`;
}

/** Navigate to `state`. With `replace`, overwrite the current history entry, so that Back skips each keystroke. */
export function navigate(state, { replace = false } = {}) {
  const url = new URL(location.href);
  url.hash = formatHash(state);
  if (replace || url.href === location.href) history.replaceState(null, "", url);
  else history.pushState(null, "", url);
  dispatchEvent(new Event("routechange"));
}
