// The pieces that several pages are made of.

import { call } from "./api.js";
import { fill, html, keepingFocus } from "./dom.js";
import { ago, moment, number } from "./format.js";
import { latestStatus, listen } from "./state.js";

const PAGE_ROWS = 50;
const TONES = { live: "good", committed: "good", rejected: "bad", abandoned: "bad", "rolled back": "warm", queued: "quiet", replaced: "quiet" };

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

/** Each column is [heading, row => cell, class]. A narrow screen goes without those of the class "extra". */
export function table(columns, rows) {
  const line = (row) => html("tr", null, columns.map(([, cell, look]) => html("td", { class: look }, cell(row))));
  const head = html("tr", null, columns.map(([title, , look]) => html("th", { class: look, scope: "col" }, title)));
  return html("div.scroll", null, html("table", null, html("thead", null, head), html("tbody", null, rows.map(line))));
}

/** A table that draws one page at a time, however many rows it has. */
export function pagedTable(columns, rows, size = PAGE_ROWS) {
  const element = html("div");
  const show = (first) => {
    const end = Math.min(rows.length, first + size);
    const turn = (text, to, disabled) => html("button", { type: "button", disabled, onclick: () => turnTo(to) }, text);
    const place = html("span", null, `${number(first + 1)}–${number(end)} of ${number(rows.length)}`);
    const turns = [turn("Previous", first - size, first === 0), turn("Next", end, end === rows.length)];
    fill(element, table(columns, rows.slice(first, end)), rows.length > size && html("div.pager", null, place, turns));
  };
  const turnTo = (first) => {
    keepingFocus(element, () => show(first));
    if (element.getBoundingClientRect().top < 0) element.scrollIntoView();
  };
  show(0);
  return element;
}

/** A box that narrows `rows` by their names or causes, and the element that `draw` fills with those left. */
export function narrowed(rows, draw) {
  const shown = html("div", null, draw(rows));
  const oninput = ({ target }) => {
    const wanted = target.value.trim().toLowerCase();
    const kept = rows.filter(({ name, cause }) => (cause ? `${name} not ready ${cause}` : name).toLowerCase().includes(wanted));
    fill(shown, kept.length ? draw(kept) : empty("No name has that in it."));
  };
  return [html("input.narrow", { type: "search", placeholder: "Filter by name", "aria-label": "Filter by name", oninput }), shown];
}

/** What `draw` makes of the status, drawn again whenever that changes. */
export async function followingStatus(draw, signal) {
  const [body, warning] = [html("div.stack"), html("div.stack")];
  function show(status) {
    const fresh = html("div", null, draw(status));
    // Drawing the same again would drop what the reader has selected.
    if (fresh.textContent !== body.textContent) keepingFocus(body, () => fill(body, [...fresh.children]));
    fill(warning);
  }
  show(latestStatus() ?? (await call("console/status", { signal })));
  listen("status", show, signal);
  listen("lost", (cause) => fill(warning, fault(`${cause} What is shown may be out of date.`)), signal);
  return [warning, body];
}

export function remark(change) {
  if (change.waits_for) return `waits for ${change.waits_for}`;
  return change.reason ?? (change.accepted && `accepted: ${change.accepted}`);
}

/** The versions of a feature or model, and the changes to it, newest first. */
export function history(item) {
  const versions = table(
    [
      ["Version", (one) => link(item.kind, `${item.name}@${one.version}`, `@${one.version}`)],
      ["State", (one) => (one.live ? badge("live", "good") : badge("not live"))],
      ["Declared at", (one) => one.place, "code loose"],
    ],
    item.versions.toReversed(),
  );
  const last = Math.max(...item.changes.map((one) => (one.state === "live" ? one.release : 0)));
  const changes = pagedTable(
    [
      ["Change", (one) => [one.action, one.version && ` @${one.version}`, html("div.reason", null, remark(one))]],
      ["Outcome", (one) => stateBadge(one.state === "live" && one.release < last ? "replaced" : one.state)],
      ["Release", (one) => one.release, "extra"],
      ["By", (one) => one.author, "extra"],
      ["When", (one) => when(one.queued_at)],
    ],
    item.changes.toReversed(),
    10,
  );
  return html("div.pair.uneven", null, card("Changes", null, changes), card("Versions", null, versions));
}

export function versionBadge(item) {
  return item.version === item.live ? badge(`version ${item.version}, live`, "good") : badge(`version ${item.version}, not live`, "warm");
}
