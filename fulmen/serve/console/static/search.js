// The list of features, searched in the browser.

import { call } from "./api.js";
import { fill, html } from "./dom.js";
import { cost, counted, number, percent } from "./format.js";
import { address, badge, card, empty, fault, figures, heading, link, note, pageOf, pagedTable, placeIn, typeOf } from "./parts.js";
import { getCatalog, listen } from "./state.js";

const FACETS = new Map([
  ["owner", (feature) => [feature.owner ?? ""]],
  ["tag", (feature) => feature.tags],
  ["source", (feature) => feature.sources],
  ["type", (feature) => [feature.type]],
]);

// A quote opens only at the start of a term or of a facet's value. Elsewhere it is a character like any other.
const TERM = /(\w+:)?"((?:\\.|[^"\\])*)"?|\S+/g;

function matchesGlob(name, [first, ...pieces]) {
  const last = pieces.pop();
  let place = name.startsWith(first) ? first.length : -1;
  for (const piece of pieces) {
    const found = place < 0 ? -1 : name.indexOf(piece, place);
    place = found < 0 ? -1 : found + piece.length;
  }
  return place >= 0 && name.endsWith(last) && name.length - last.length >= place;
}

function testFor(term) {
  const [, facet, value] = term.match(/^(\w+):(.*)$/s) ?? [];
  if (FACETS.has(facet)) return (feature) => FACETS.get(facet)(feature).some((own) => own.toLowerCase() === value);
  const pieces = term.split("*");
  return pieces.length > 1 ? (feature) => matchesGlob(feature.lowerName, pieces) : (feature) => feature.words.includes(term);
}

function termOf([whole, facet = "", quoted]) {
  if (quoted === undefined) return whole;
  try {
    return facet + JSON.parse(`"${quoted}"`);
  } catch {
    // Its backslash is no escape.
    return facet + quoted;
  }
}

/** Every term has to match. An exact name comes first, and then those that have all terms in their name. */
function search(features, text) {
  const terms = [...text.matchAll(TERM)].map((match) => termOf(match).toLowerCase());
  const tests = terms.map(testFor);
  const ranks = [[], [], []];
  for (const feature of features.filter((feature) => tests.every((test) => test(feature)))) {
    const name = feature.lowerName;
    ranks[name === terms[0] ? 0 : terms.every((term) => name.includes(term)) ? 1 : 2].push(feature);
  }
  return [].concat(...ranks);
}

export const facetTerm = (facet, value) => `${facet}:${/[\s"]/.test(value) ? JSON.stringify(value) : value}`;

export function facetLink(facet, value) {
  const q = facetTerm(facet, value);
  return html("a.chip", { href: address("features", { q }), title: `All with this ${facet}` }, facet === "tag" ? `#${value}` : value);
}

const COLUMNS = [
  ["Feature", (feature) => [link("feature", feature.name), feature.is_label && badge("label", "busy"), html("div.summary", null, feature.summary)], "wide"],
  ["Type", (feature) => [typeOf(feature.type), feature.per_candidate && html("div.summary", null, "per candidate")], "tight"],
  ["Sources", (feature) => feature.sources.map((source) => facetLink("source", source)), "extra"],
  ["Owner and tags", (feature) => [feature.owner && facetLink("owner", feature.owner), feature.tags.map((tag) => facetLink("tag", tag))], "extra"],
  ["Version", (feature) => feature.version, "right extra"],
];

function overview(catalog) {
  const labels = catalog.features.filter((feature) => feature.is_label).length;
  const before = catalog.nodes_before_merge;
  const skipped = Object.entries(catalog.skipped);
  return [
    figures(
      ["Live features", number(catalog.features.length - labels), labels > 0 && `and ${counted(labels, "label")}`],
      ["Nodes in the plan", number(catalog.nodes), `merged from ${number(before)}`],
      ["Nodes saved by sharing", before ? percent(before - catalog.nodes, before) : "0%"],
      ["Estimated cost", cost(catalog.cost), "for all features"],
    ),
    skipped.length > 0 && card("Left out of the plan", null, pagedTable("skipped", [["Name", ([name]) => name, "code"], ["Cause", ([, cause]) => cause]], skipped, 5)),
  ];
}

/** The features that use a node. It writes into `scope` which node that is. */
async function usersOf(node, catalog, scope, signal) {
  const { text, features } = await call(`console/nodes/${encodeURIComponent(node)}`, { signal });
  const which = text ? ["Only those that use ", html("code", null, text), ". "] : "The plan does not have this node. ";
  fill(scope, html("p.note.scope", null, which, html("a", { href: address("features") }, "Show all features")));
  const names = new Set(features);
  return catalog.features.filter(({ name }) => names.has(name));
}

function moveTo(event, element) {
  event.preventDefault();
  element?.focus();
}

export async function searchPage({ query, signal }) {
  const node = query.get("node");
  let features, found, columns;
  const [top, scope, list, tally] = [html("div.stack"), html("div"), html("div"), html("span.tally", { role: "status" })];
  const input = html("input", {
    id: "search",
    type: "search",
    value: query.get("q"),
    placeholder: "Search names and descriptions, or try  *_7d   source:orders   owner:ranking   tag:ctr",
    "aria-label": "Search features",
    autocomplete: "off",
    spellcheck: "false",
    oninput() {
      placeIn("features").first = 0;
      show();
      history.replaceState(history.state, "", address("features", (node || input.value) && { ...(node && { node }), q: input.value }));
    },
    onkeydown(event) {
      if (event.key === "Enter" && found.length) location.hash = pageOf("feature", found[0].name);
      if (event.key === "ArrowDown") moveTo(event, list.querySelector(".name"));
    },
  });
  list.addEventListener("keydown", (event) => {
    const row = event.target.closest("tbody tr");
    if (row && event.key === "ArrowDown") moveTo(event, row.nextElementSibling?.querySelector(".name"));
    if (row && event.key === "ArrowUp") moveTo(event, row.previousElementSibling?.querySelector(".name") ?? input);
  });
  function show() {
    found = search(features, input.value);
    const none = features.length || node ? "No feature matches." : ["No feature is live yet. Run ", html("code", null, "fulmen release"), "."];
    fill(list, found.length ? pagedTable("features", columns, found) : empty(none));
    fill(tally, `${number(found.length)} of ${number(features.length)}`);
  }
  async function showAll(catalog) {
    features = node ? await usersOf(node, catalog, scope, signal) : catalog.features;
    columns = catalog.features.some((feature) => feature.owner || feature.tags.length) ? COLUMNS : COLUMNS.toSpliced(3, 1);
    const about = note(`Release ${catalog.release}, served as plan `, html("code", null, catalog.plan));
    fill(top, heading("Features", catalog.release > 0 && about), catalog.release > 0 && overview(catalog));
    show();
  }
  await showAll(await getCatalog());
  listen("catalog", (catalog) => showAll(catalog).catch(({ message }) => fill(scope, fault(message))), signal);
  return [top, html("section.card", null, html("div.search", null, input, tally), scope, list)];
}
