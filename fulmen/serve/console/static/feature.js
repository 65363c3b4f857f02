// One feature's page.

import { call } from "./api.js";
import { valuesCard } from "./chart.js";
import { html } from "./dom.js";
import { cost } from "./format.js";
import { graphCard } from "./graph.js";
import { address, badge, card, heading, history, link, note, typeOf, versionBadge, wrappable } from "./parts.js";
import { facetLink } from "./search.js";

function costCard(feature) {
  const line = (label, nanoseconds, look) => [
    html("span", null, label),
    html(`div.track.${look}`, null, html("div", { style: { width: `${(100 * nanoseconds) / (feature.cost || 1)}%` } })),
    html("b", null, cost(nanoseconds)),
  ];
  const each = feature.per_candidate ? ", for one candidate" : "";
  return card(
    "Cost",
    null,
    html("div.ranking.cost", null, line("Run alone", feature.cost, "shared"), line("Added to the plan", feature.added_cost, "own")),
    note(`An estimate, at 1,000 events a key${each}.`),
    [...new Set(feature.must_scan)].map((why) => html("p.caution", null, `It scans its whole window, however long: ${why}.`)),
  );
}

function modelsCard({ models }) {
  const listed = html("div.sharers", null, models.map((name) => link("model", name)));
  return card("Models", null, models.length ? listed : note("No declared model reads it, so none checks its changes."));
}

export async function featurePage({ name, signal }) {
  const feature = await call(`console/features/${encodeURIComponent(name)}`, { signal });
  const label = feature.version === feature.live ? feature.name : `${feature.name}@${feature.version}`;
  const title = [
    html("span.code", null, wrappable(feature.name)),
    typeOf(feature.type),
    feature.per_candidate && badge("per candidate"),
    feature.is_label && badge("label", "busy"),
    versionBadge(feature),
    feature.owner && facetLink("owner", feature.owner),
    feature.tags.map((tag) => facetLink("tag", tag)),
  ];
  const attempt = !feature.is_label && html("a.button.primary", { href: address("try", { features: label }) }, "Try it");
  return [
    heading(title, feature.description && html("p.about", null, feature.description), attempt),
    graphCard(feature),
    html("div.pair.uneven", null, valuesCard(label, signal), html("div.stack", null, costCard(feature), modelsCard(feature))),
    history(feature),
  ];
}
