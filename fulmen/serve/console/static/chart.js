// The distribution of a feature's values.

import { call } from "./api.js";
import { fill, html } from "./dom.js";
import { brief, counted, exact, number, percent, span } from "./format.js";
import { kept } from "./memory.js";
import { card, empty, fault, note } from "./parts.js";

const ORIGINS = {
  served: {
    title: "Served",
    source: "from the request log, as this plan served them",
  },
  stored: {
    title: "Stored rows",
    source: "computed for requests sampled from the newest stored rows",
  },
};
const MEASURES = { length: " The chart shows their lengths.", element: " The chart shows the items in them." };

const tile = ([label, value]) => html("div", null, html("dt", null, label), html("dd", null, value));

function histogram({ bins }) {
  const most = Math.max(...bins.map((bin) => bin.count));
  const bar = ({ low, high, count }) => {
    const title = `${low === high ? brief(low) : `${brief(low)} to ${brief(high)}`}: ${number(count)}`;
    return html("div", { title }, count > 0 && html("div", { style: { height: `${(100 * count) / most}%` } }));
  };
  const [low, high] = [bins[0].low, bins.at(-1).high];
  const ticks = bins.every((bin) => bin.low === bin.high && brief(bin.low).length < 5) ? bins.map((bin) => bin.low) : null;
  const ends = low === high ? [low] : bins.length % 2 ? [low, high] : [low, bins[bins.length / 2].low, high];
  const axis = html(ticks || low === high ? "div.axis.each" : "div.axis", null, (ticks ?? ends).map((at) => html("span", null, brief(at))));
  return html("div.chart", null, html("div.histogram", { role: "img", "aria-label": "Histogram" }, bins.map(bar)), axis);
}

function ranking({ categories, count, items = count }) {
  const line = (category) => [
    html("code", { title: exact(category.value) }, exact(category.value)),
    html("div.track", null, html("div", { style: { width: `${(100 * category.count) / categories[0].count}%` } })),
    html("span", null, percent(category.count, items)),
  ];
  return html("div.ranking", null, categories.map(line));
}

function drawn({ origin, summary, cause }) {
  if (!summary) return empty(cause ?? "The request log holds no value of it from this plan yet.");
  const { count, nulls, not_ready, quantiles = {}, distinct } = summary;
  const shares = [["null", percent(nulls, count)], ["not ready", percent(not_ready, count)]];
  const facts = [...Object.entries(quantiles).map(([name, value]) => [name, brief(value)]), ...(distinct ? [["distinct", number(distinct)]] : [])];
  const period = span(summary.since, summary.until);
  return [
    summary.bins ? histogram(summary) : summary.categories ? ranking(summary) : empty("There is no value to chart."),
    html("dl.facts", null, [...facts, ...shares].map(tile)),
    summary.causes.map((cause) => fault(`Not ready: ${cause}`)),
    note(`${counted(count, "value")} ${ORIGINS[origin].source}, `, html("span.tight", null, period), ".", MEASURES[summary.measure]),
  ];
}

/** It loads by itself, so that the rest of the page does not wait for it. */
export function valuesCard(name, signal) {
  const body = html("div.values", null, empty("Sampling…"));
  const buttons = new Map(
    Object.entries(ORIGINS).map(([origin, { title }]) => [origin, html("button", { type: "button", onclick: () => load(origin) }, title)]),
  );
  const chosen = kept("values", { origin: "" });
  let latest;
  async function load(origin) {
    chosen.origin = origin;
    const asked = (latest = call(`console/features/${encodeURIComponent(name)}/values?origin=${origin}`, { signal }));
    body.ariaBusy = "true";
    const found = await asked.catch((error) => ({ origin, error }));
    if (asked !== latest) return;
    for (const [own, button] of buttons) button.ariaPressed = String(own === found.origin);
    fill(body, found.error ? fault(found.error.message) : drawn(found)).ariaBusy = "false";
  }
  load(chosen.origin);
  return card("Values", html("div.switch", null, [...buttons.values()]), body);
}
