// The filterable image gallery of an evaluation, a gate or a slice.

import { createCard, createPlaceholderCard } from "./cards.js";
import { countMatches, hasObjectFilter, listKindOptions, matchesSearch, selectAnnotations } from "./filter.js";
import { hasThumbnail } from "./renderer.js";
import { navigate } from "./router.js";
import { cloneTemplate, createHtml, createPartFinder, formatCount, formatInteger, sum } from "./utils.js";

const CARD_BATCH_SIZE = 12;
const SEARCH_DEBOUNCE_MS = 150;

export class GalleryPanel {
  /** `searchIndex` has the name and counts of every image of an evaluation, including those that are not drawn. */
  constructor(element, data, searchIndex) {
    Object.assign(this, { element, data, searchIndex, getPart: createPartFinder(element) });
    this.imagesByName = new Map(data.images.map((image) => [image.name, image]));
    this.kindOptions = listKindOptions(data.groups);
    element.querySelector(".fallback").replaceWith(cloneTemplate("gallery"));
    this.getPart("cards").classList.toggle("side-by-side", data.images[0]?.panes.length > 1);
    for (const name of ["class", "kind"]) this.getPart(name).parentElement.hidden = !data.groups.length;

    this.getPart("class").addEventListener("change", ({ target }) => {
      this.updateState({ class: target.value, cell: "" });
    });
    this.getPart("kind").addEventListener("change", ({ target }) => {
      this.updateState({ kind: "", cause: "", primary: "", cell: "", ...this.kindOptions[target.value].filter });
    });
    this.getPart("name").addEventListener("input", ({ target }) => {
      clearTimeout(this.searchTimer);
      const search = () => this.updateState({ name: target.value }, { replace: Boolean(this.state.name) });
      this.searchTimer = setTimeout(search, SEARCH_DEBOUNCE_MS);
    });
    this.getPart("clear").addEventListener("click", () => navigate({ panel: element.id }));
    this.getPart("more").addEventListener("click", () => this.appendCards());
  }

  updateState(changes, options) {
    navigate({ ...this.state, ...changes }, options);
  }

  render(state) {
    this.state = state;
    const isUnfiltered = !hasObjectFilter(state);
    const includesEmptyImages = isUnfiltered && (state.name || this.data.is_image_level);
    this.matches = this.data.images
      .filter((image) => matchesSearch(state, image.name))
      .map((image) => ({
        image,
        selected: selectAnnotations(state, image),
        hasThumbnails: image.panes.every(hasThumbnail),
      }))
      .filter(({ selected }) => selected.length || includesEmptyImages)
      .sort((a, b) => b.hasThumbnails - a.hasThumbnails || b.selected.length - a.selected.length);
    const searched = state.name && isUnfiltered ? this.searchIndex : [];
    this.indexMatches = searched.filter(({ name }) => matchesSearch(state, name) && !this.imagesByName.has(name));
    this.renderControls();
    this.getPart("cards").replaceChildren();
    this.appendCards();
  }

  /** Return the images that the viewer's previous and next buttons cycle through, starting at `image`. */
  getViewerSequence(image) {
    const matching = this.matches.map((match) => match.image);
    return matching.includes(image) ? matching : this.data.images;
  }

  renderControls() {
    const { state, data: { groups } } = this;
    const createOption = (value, text, count) => createHtml("option", { value }, `${text} (${formatInteger(count)})`);
    const groupsByClass = new Map(state.class ? [[state.class, []]] : []);
    for (const group of groups) {
      if (!groupsByClass.has(group.cls)) groupsByClass.set(group.cls, []);
      groupsByClass.get(group.cls).push(group);
    }
    const anyClassState = { ...state, class: "", cell: "" };
    const classNames = [...groupsByClass.keys()].sort(new Intl.Collator("en", { numeric: true }).compare);
    this.getPart("class").replaceChildren(
      createHtml("option", { value: "" }, "all"),
      ...classNames.map((name) => createOption(name, name, countMatches(anyClassState, groupsByClass.get(name)))),
    );
    this.getPart("class").value = state.class ?? "";

    const options = this.kindOptions.map(({ text, filter }, index) =>
      createOption(index, text, countMatches({ class: state.class, ...filter }, groups))
    );
    const selectedIndex = this.kindOptions
      .findIndex(({ filter }) => filter.kind === state.kind && filter.cause === state.cause);
    if (selectedIndex < 0 || state.cell || state.primary) {
      options.push(createHtml("option", { selected: "", disabled: "" }, this.describeLinkFilter()));
    } else {
      options[selectedIndex].selected = true;
    }
    this.getPart("kind").replaceChildren(...options);
    if (this.getPart("name").value !== (state.name ?? "")) this.getPart("name").value = state.name ?? "";
    this.getPart("clear").disabled = !hasObjectFilter(state) && !state.name;
  }

  /** Describe a filter that was set by a table link and has no option in the Show menu. */
  describeLinkFilter() {
    const { cell, kind = "any", cause } = this.state;
    if (cell) return cell.split("-").map((index) => this.data.confusion?.names[index]).join(" predicted as ");
    if (cause) return `${kind}: primarily ${cause}`;
    const presentKinds = kind.split(",").filter((name) => this.data.groups.some((group) => group.kind === name));
    return presentKinds.join(" or ") || kind;
  }

  appendCards() {
    const cards = this.getPart("cards");
    const entries = [...this.matches, ...this.indexMatches];
    for (const entry of entries.slice(cards.childElementCount, cards.childElementCount + CARD_BATCH_SIZE)) {
      cards.append(entry.image ? createCard(this.state, entry.image, entry.selected) : createPlaceholderCard(entry));
    }
    const cardCount = cards.childElementCount;
    const hasMore = cardCount < entries.length;
    this.getPart("more").hidden = !hasMore;
    const sentences = this.state.name ? this.describeSearch(cardCount) : this.describeFilter(cardCount, hasMore);
    this.getPart("status").textContent = sentences.join(" ");
  }

  describeSearch(cardCount) {
    const { state, data } = this;
    const matchCount = this.matches.length + this.indexMatches.length;
    const sentences = [`${formatInteger(cardCount)} of ${formatCount(matchCount, "matching image")} shown.`];
    const isExhaustive = this.searchIndex.length && !hasObjectFilter(state);
    if (!isExhaustive && data.images.length < data.total_image_count) {
      sentences.push(`The search covers only the ${formatCount(data.images.length, "image")} in this gallery.`);
    }
    return sentences;
  }

  describeFilter(cardCount, hasMore) {
    const { state, data } = this;
    const objectCount = sum(this.matches.slice(0, cardCount).map((match) => match.selected.length));
    const [shown, total, noun] = data.is_image_level && !hasObjectFilter(state)
      ? [cardCount, data.total_image_count, "image"]
      : [objectCount, countMatches(state, data.groups), "object"];
    const sentences = [`${formatInteger(shown)} of ${formatCount(total, noun)} shown.`];
    const secondaryCount = state.cause ? total - countMatches({ ...state, primary: "yes" }, data.groups) : 0;
    if (secondaryCount) {
      sentences.push(`The list of causes counts ${formatInteger(secondaryCount)} of them under another cause.`);
    }
    if (shown < total && !hasMore) sentences.push("The rest exceed the report's size limit.");
    return sentences;
  }
}
