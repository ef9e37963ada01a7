// DOM construction, number formatting and arithmetic. Strings become text nodes, so they are never parsed as markup.

function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else element.setAttribute(name, value);
  }
  element.append(...children.filter(Boolean));
  return element;
}

/** Create an HTML element. A function in `attributes` is added as a listener for the event of that name. */
export function createHtml(tag, attributes = {}, ...children) {
  return populateElement(document.createElement(tag), attributes, children);
}

export function createSvg(tag, attributes = {}, ...children) {
  return populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

export function cloneTemplate(id) {
  return document.getElementById(id).content.cloneNode(true);
}

/** Return a function that finds a descendant of `root` by its data-part attribute. */
export function createPartFinder(root) {
  return (name) => root.querySelector(`[data-part="${name}"]`);
}

export function formatInteger(value) {
  return value.toLocaleString("en");
}

export function formatCount(count, noun) {
  return `${formatInteger(count)} ${noun}${count === 1 ? "" : "s"}`;
}

export function clamp(value, min, max) {
  return Math.min(Math.max(value, min), max);
}

export function sum(values) {
  return values.reduce((total, value) => total + value, 0);
}
