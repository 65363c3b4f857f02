// One feature's page.

import { valuesCard } from "./chart.js";
import { html } from "./dom.js";
import { followingReleases } from "./follow.js";
import { cost, number } from "./format.js";
import { graphCard } from "./graph.js";
import { historyCards, notices, referenceOf, unreleasedPage, versionBadge } from "./history.js";
import { address, badge, card, heading, link, note, typeOf, wrappable } from "./parts.js";
import { facetLink } from "./search.js";

const MAX_MODELS = 40;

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

/** The versions of models that read this version, and the live ones that read another. */
function modelsCard({ name, version, models }) {
  const modelLink = (model) => link("model", model.is_live ? model.name : `${model.name}@${model.version}`);
  const entry = (model) => html("span", null, modelLink(model), model.pinned && [" ", badge("pinned", "warm")]);
  const other = (model) => note(modelLink(model), " reads ", link("feature", `${name}@${model.reads}`, `version ${model.reads}`), ".");
  const readers = models.filter((model) => model.reads === version).sort((one, next) => next.is_live - one.is_live);
  const more = readers.length - MAX_MODELS;
  const listed = html("div.sharers", null, readers.slice(0, MAX_MODELS).map(entry), more > 0 && `and ${number(more)} more`);
  const others = models.filter((model) => model.is_live && model.reads !== version);
  return card("Models", null, readers.length ? listed : note("No model reads this version."), others.map(other));
}

function drawn(feature, signal) {
  if (!feature.version) return unreleasedPage(feature);
  const title = [
    html("span.code", null, wrappable(feature.name)),
    typeOf(feature.type),
    feature.per_candidate && badge("per candidate"),
    feature.is_label && badge("label", "busy"),
    versionBadge(feature),
    feature.owner && facetLink("owner", feature.owner),
    feature.tags.map((tag) => facetLink("tag", tag)),
  ];
  const attempt = !feature.is_label && html("a.button.primary", { href: address("try", { features: referenceOf(feature) }) }, "Try it");
  // The values are asked for by version, so that a release cannot put another version's under this graph.
  const values = valuesCard(`${feature.name}@${feature.version}`, signal);
  return [
    heading(title, feature.description && html("p.about", null, feature.description), attempt),
    notices(feature),
    graphCard(feature),
    html("div.pair.uneven", null, values, html("div.stack", null, costCard(feature), modelsCard(feature))),
    historyCards(feature),
  ];
}

export function featurePage({ name, signal }) {
  return followingReleases(`console/features/${encodeURIComponent(name)}`, (feature) => drawn(feature, signal), signal);
}
