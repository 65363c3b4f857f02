// The pieces that several pages are made of.

import { fill, html, keepingFocus } from "./dom.js";
import { ago, moment, number } from "./format.js";
import { kept } from "./memory.js";

const PAGE_ROWS = 50;
const TONES = { live: "good", committed: "good", rejected: "bad", abandoned: "bad", "rolled back": "warm", retired: "warm", queued: "quiet", "was live": "quiet" };

export const address = (page, query) => `#/${page}${query ? `?${new URLSearchParams(query)}` : ""}`;
export const pageOf = (kind, name) => `#/${kind}s/${encodeURIComponent(name)}`;
/** A long name wraps after an underscore, and not inside a word. */
export const wrappable = (name) => name.split(/(?<=_)/).map((part, place) => [place > 0 && html("wbr"), part]);
export const link = (kind, name, text = name) => html("a.name", { href: pageOf(kind, name) }, wrappable(text));
export const badge = (text, tone = "quiet") => html(`span.badge.${tone}`, null, text);
export const stateBadge = (state) => badge(state, TONES[state] ?? "busy");
export const typeOf = (type) => html("span.type", null, type);
export const note = (...text) => html("p.note", null, text);
export const empty = (...text) => html("p.empty", null, text);
export const fault = (...text) => html("p.fault", { role: "alert" }, text);
export const when = (iso) => html("time", { datetime: iso, title: `${moment(iso)} UTC` }, ago(iso));

export function card(title, aside, ...body) {
  return html("section.card", { "aria-label": title }, html("header", null, html("h2", null, title), aside), body);
}

export function heading(title, about, ...actions) {
  return html("div.heading", null, html("div", null, html("h1", null, title), about), html("div.actions", null, actions));
}

/** Each figure is [label, value, remark]. */
export function figures(...listed) {
  const tile = ([label, value, remark]) =>
    html("div", null, html("dt", null, label), html("dd", null, value, remark && html("small", null, remark)));
  return html("dl.figures", null, listed.map(tile));
}

/** Names and their values, one pair a line. */
export function properties(values) {
  return html("dl.properties", null, Object.entries(values).map(([name, value]) => [html("dt", null, name), html("dd.code", null, value)]));
}

/** Each column is [heading, row => cell, class]. A narrow screen goes without those of the class "extra". */
export function table(columns, rows) {
  const line = (row) => html("tr", null, columns.map(([, cell, look]) => html("td", { class: look }, cell(row))));
  const head = html("tr", null, columns.map(([title, , look]) => html("th", { class: look, scope: "col" }, title)));
  return html("div.scroll", null, html("table", null, html("thead", null, head), html("tbody", null, rows.map(line))));
}

/** The place in a list, with Previous and Next. It is nothing if all rows fit on one page. */
export function pager(first, size, total, turnTo) {
  const end = Math.min(total, first + size);
  const turn = (text, to, disabled) => html("button", { type: "button", disabled, onclick: () => turnTo(to) }, text);
  const place = html("span", null, `${number(first + 1)}–${number(end)} of ${number(total)}`);
  return total > size && html("div.pager", null, place, turn("Previous", first - size, first === 0), turn("Next", end, end === total));
}

/** The first row that the visit's table of this name shows. */
export const placeIn = (name) => kept(`place in ${name}`, { first: 0 });

/** A table that draws one page at a time, however many rows it has. */
export function pagedTable(name, columns, rows, size = PAGE_ROWS) {
  const [element, place] = [html("div"), placeIn(name)];
  const show = (first) => {
    place.first = first;
    fill(element, table(columns, rows.slice(first, first + size)), pager(first, size, rows.length, turnTo));
  };
  const turnTo = (first) => {
    keepingFocus(element, () => show(first));
    if (element.getBoundingClientRect().top < 0) element.scrollIntoView();
  };
  show(place.first < rows.length ? place.first : 0);
  return element;
}

export function filterBox(value, oninput) {
  return html("input.narrow", { type: "search", value, placeholder: "Filter by name", "aria-label": "Filter by name", oninput });
}

/** A box that narrows `rows` by their names or causes, and the element in which `draw` makes the table `list` of the rest. */
export function narrowed(list, rows, draw) {
  const [shown, filter] = [html("div"), kept(`filter of ${list}`, { text: "" })];
  function show() {
    const wanted = filter.text.trim().toLowerCase();
    const left = wanted ? rows.filter(({ name, cause }) => (cause ? `${name} not ready ${cause}` : name).toLowerCase().includes(wanted)) : rows;
    fill(shown, left.length ? draw(left) : empty("No name has that in it."));
  }
  const oninput = ({ target }) => {
    filter.text = target.value;
    placeIn(list).first = 0;
    show();
  };
  show();
  return [filterBox(filter.text, oninput), shown];
}
