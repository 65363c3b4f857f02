// The release queue and each replica's plan, as they change.

import { call } from "./api.js";
import { fill, html, keepingFocus } from "./dom.js";
import { counted, number } from "./format.js";
import { badge, card, empty, fault, figures, heading, link, note, remark, stateBadge, table, when } from "./parts.js";
import { latestStatus, listen } from "./state.js";

function nameOf(change) {
  // What never shipped has no page, and what was retired has one for each version.
  const hasPage = change.state === "live" && change.version;
  const name = hasPage ? link(change.kind, `${change.name}@${change.version}`, change.name) : html("span.code", null, change.name);
  return [name, change.kind === "model" && badge("model"), html("div.reason", null, remark(change))];
}

const action = (one) => [one.action, one.force && " --force", one.accept && " --accept"];
const QUEUE = [
  ["Name", nameOf, "wide"],
  ["Action", action, "tight extra"],
  ["State", (one) => [stateBadge(one.state), !one.attended && badge("unattended", "warm")], "tight"],
  ["Priority", (one) => one.priority, "right extra"],
  ["By", (one) => one.author, "extra"],
  ["Queued", (one) => when(one.queued_at), "extra"],
];
const RECENT = [
  ["Name", nameOf, "wide"],
  ["Action", action, "tight extra"],
  ["Outcome", (one) => stateBadge(one.state)],
  ["Ended", (one) => when(one.finished_at ?? one.queued_at), "extra"],
];
const RELEASES = [
  ["Release", (one) => one.release],
  ["State", (one) => stateBadge(one.state)],
  ["Changes", (one) => number(one.changes), "right"],
  ["By", (one) => one.author, "extra"],
  ["When", (one) => when(one.at)],
];

function replicasCard({ value, error }, committed) {
  const standing = ({ release }) =>
    release === committed ? badge("up to date", "good") : release > committed ? badge("on trial", "busy") : badge("behind", "warm");
  const columns = [
    ["Replica", (one) => one.name, "code wide"],
    ["Plan", (one) => one.plan, "code tight"],
    ["Release", (one) => one.release, "right extra"],
    ["State", (one) => committed !== undefined && standing(one)],
  ];
  return card("Replicas", null, error ? fault(error) : table(columns, value));
}

function drawn({ releases, replicas }) {
  const replicasShown = replicasCard(replicas, releases.value?.release);
  if (releases.error) return [fault(`The queue cannot be read. ${releases.error}`), replicasShown];
  const { release, queued, queue, recent, releases: latest } = releases.value;
  const plans = new Set(replicas.value?.map((one) => one.plan));
  const cut = queued > queue.length && html("span.tally", null, `the first ${queue.length} of ${number(queued)}`);
  const orAbsent = (columns, rows, text) => (rows.length ? table(columns, rows) : empty(text));
  return [
    figures(
      ["Live release", release || "None"],
      ["Changes in the queue", number(queued)],
      ["Replicas", replicas.value?.length ?? "Unknown", plans.size > 0 && `on ${counted(plans.size, "plan")}`],
    ),
    replicasShown,
    card("Queue", cut, orAbsent(QUEUE, queue, "Nothing is waiting.")),
    html(
      "div.pair.uneven",
      null,
      card("Last changes", null, orAbsent(RECENT, recent, "No change has ended yet.")),
      card("Last releases", null, orAbsent(RELEASES, latest, "Nothing is released yet.")),
    ),
  ];
}

export async function releasesPage({ signal }) {
  const [body, warning] = [html("div.stack"), html("div.stack")];
  function show(status) {
    const fresh = html("div", null, drawn(status));
    // Drawing the same again would drop what the reader has selected.
    if (fresh.textContent !== body.textContent) keepingFocus(body, () => fill(body, [...fresh.children]));
    fill(warning);
  }
  show(latestStatus() ?? (await call("console/status", { signal })));
  listen("status", show, signal);
  listen("lost", (cause) => fill(warning, fault(`${cause} What is shown may be out of date.`)), signal);
  return [heading("Releases", note("The queue in its order, and the plan that each replica holds. This page follows them.")), warning, body];
}
