// The release queue and each replica's plan, as they change.

import { html } from "./dom.js";
import { counted, number } from "./format.js";
import { badge, card, empty, fault, figures, followingStatus, heading, link, note, remark, stateBadge, table, when } from "./parts.js";

function nameOf(change) {
  // What never shipped has no page, and what was retired has one for each version.
  const hasPage = change.state === "live" && change.version;
  const name = hasPage ? link(change.kind, `${change.name}@${change.version}`, change.name) : html("span.code", null, change.name);
  return [name, change.kind !== "feature" && badge(change.kind), html("div.reason", null, remark(change))];
}

const action = (row) => [row.action, row.force && " --force", row.accept && " --accept"];
const QUEUE = [
  ["Name", nameOf, "wide"],
  ["Action", action, "tight extra"],
  ["State", (row) => [stateBadge(row.state), !row.attended && badge("unattended", "warm")], "tight"],
  ["Priority", (row) => row.priority, "right extra"],
  ["By", (row) => row.author, "extra"],
  ["Queued", (row) => when(row.queued_at), "extra"],
];
const RECENT = [
  ["Name", nameOf, "wide"],
  ["Action", action, "tight extra"],
  ["Outcome", (row) => stateBadge(row.state)],
  ["Ended", (row) => when(row.finished_at ?? row.queued_at), "extra"],
];
const RELEASES = [
  ["Release", (row) => row.release],
  ["State", (row) => [stateBadge(row.state), row.reason && html("div.reason", null, row.reason)]],
  ["Changes", (row) => number(row.changes), "right"],
  ["By", (row) => row.author, "extra"],
  ["When", (row) => when(row.at)],
];

function replicasCard({ value, error }, committed) {
  const progress = ({ release }) =>
    release === committed ? badge("up to date", "good") : release > committed ? badge("on trial", "busy") : badge("behind", "warm");
  const columns = [
    ["Replica", (row) => row.name, "code wide"],
    ["Plan", (row) => row.plan, "code tight"],
    ["Release", (row) => row.release, "right extra"],
    ["State", (row) => committed !== undefined && progress(row)],
  ];
  return card("Replicas", null, error ? fault(error) : table(columns, value));
}

function drawn({ releases, replicas }) {
  const replicasShown = replicasCard(replicas, releases.value?.release);
  if (releases.error) return [fault(`The queue cannot be read. ${releases.error}`), replicasShown];
  const { release, queued, queue, recent, releases: latest } = releases.value;
  const plans = new Set(replicas.value?.map((row) => row.plan));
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
  const about = note("The queue in its order, and the plan that each replica holds. This page follows them.");
  return [heading("Releases", about), await followingStatus(drawn, signal)];
}
