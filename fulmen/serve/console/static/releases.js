// The release queue and each replica's plan, as they change.

import { call } from "./api.js";
import { html } from "./dom.js";
import { followingStatus, redraw, refreshing } from "./follow.js";
import { counted, number } from "./format.js";
import { outcomeBadge, remark } from "./history.js";
import { kept } from "./memory.js";
import { badge, card, empty, fault, figures, filterBox, heading, link, note, pager, stateBadge, table, when } from "./parts.js";
import { getStatus } from "./state.js";

const OUTCOMES = { "": "All", live: "Shipped", rejected: "Rejected", "rolled back": "Rolled back" };

function nameOf(change) {
  const page = change.release && change.version ? `${change.name}@${change.version}` : change.name;
  const name = change.kind === "file" ? html("span.code.loose", null, change.name) : link(change.kind, page, change.name);
  return [name, change.kind !== "feature" && badge(change.kind), html("div.reason", null, remark(change))];
}

const action = (row) => [row.action, row.force && " --force", row.accept && " --accept", row.sync && " --sync"];
const QUEUE = [
  ["Name", nameOf, "wide"],
  ["Action", action, "tight extra"],
  ["State", (row) => [stateBadge(row.state), !row.attended && badge("unattended", "warm")], "tight"],
  ["Priority", (row) => row.priority, "right extra"],
  ["By", (row) => row.author, "extra"],
  ["Queued", (row) => when(row.queued_at), "extra"],
];
const ENDED = [
  ["Name", nameOf, "wide"],
  ["Action", action, "tight extra"],
  ["Outcome", (row) => outcomeBadge(row, row.live)],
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
    ["Replica", (row) => row.name, "code loose wide"],
    ["Plan", (row) => row.plan, "code tight extra"],
    ["Release", (row) => row.release, "right"],
    ["State", (row) => (row.is_silent ? badge("not responding", "bad") : committed !== undefined && progress(row))],
  ];
  return card("Replicas", null, error ? fault(error) : table(columns, value));
}

const orAbsent = (columns, rows, text) => (rows.length ? table(columns, rows) : empty(text));

function present({ releases, replicas }) {
  const replicasShown = replicasCard(replicas, releases.value?.release);
  if (releases.error) return [fault(`The queue cannot be read. ${releases.error}`), replicasShown];
  const { release, queued, queue } = releases.value;
  const responding = replicas.value?.filter((row) => !row.is_silent);
  const plans = new Set(responding?.map((row) => row.plan));
  const cut = queued > queue.length && html("span.tally", null, `the first ${queue.length} of ${number(queued)}`);
  return [
    figures(
      ["Live release", release || "None"],
      ["Changes in the queue", number(queued)],
      ["Replicas responding", responding?.length ?? "Unknown", plans.size > 0 && `on ${counted(plans.size, "plan")}`],
    ),
    replicasShown,
    card("Queue", cut, orAbsent(QUEUE, queue, "Nothing is waiting.")),
  ];
}

const releasesCard = ({ releases }) => releases.value && card("Last releases", null, orAbsent(RELEASES, releases.value.releases, "Nothing is released yet."));

/** Every change that has ended. The server counts, filters and pages them, since one command may bring thousands. */
async function changesCard(signal) {
  const wanted = kept("changes", { state: "", name: "", skip: 0 });
  const [outcomes, list] = [html("div.switch"), html("div")];
  let latest;
  async function refresh() {
    const asked = (latest = call(`console/changes?${new URLSearchParams(wanted)}`, { signal }));
    const { counts, changes, size, error } = await asked.catch((error) => ({ error }));
    if (asked !== latest) return;
    if (error) return redraw(list, fault(`The changes cannot be read. ${error.message}`));
    counts[""] = Object.values(counts).reduce((sum, count) => sum + count, 0);
    const outcome = ([state, title]) => {
      const properties = { type: "button", value: state, "aria-label": title, onclick: () => show({ state, skip: 0 }) };
      return html("button", properties, `${title} `, html(state === "rejected" && counts[state] ? "b.bad" : "b", null, number(counts[state] ?? 0)));
    };
    redraw(outcomes, Object.entries(OUTCOMES).map(outcome));
    for (const button of outcomes.children) button.ariaPressed = String(button.value === wanted.state);
    const none = wanted.state || wanted.name ? "No change matches." : "No change has ended yet.";
    redraw(list, [orAbsent(ENDED, changes, none), pager(wanted.skip, size, counts[wanted.state] ?? 0, (skip) => show({ skip }))]);
  }
  function show(choice) {
    Object.assign(wanted, choice);
    refresh();
  }
  const filter = filterBox(wanted.name, ({ target }) => show({ name: target.value.trim(), skip: 0 }));
  await refreshing(refresh, signal, { always: true });
  return card("Changes", filter, html("div.outcomes", null, outcomes), list);
}

export async function releasesPage({ signal }) {
  const about = note("The queue in its order, and the plan that each replica holds. This page follows them.");
  const [status, changes] = await Promise.all([getStatus(signal), changesCard(signal)]);
  const past = html("div.pair.uneven.apart", null, changes, followingStatus(status, releasesCard, signal));
  return [heading("Releases", about), followingStatus(status, present, signal), past];
}
