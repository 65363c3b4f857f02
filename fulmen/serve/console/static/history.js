// The past of a feature or model: its versions, and how each change to it has ended.

import { html } from "./dom.js";
import { badge, card, fault, heading, link, note, pagedTable, stateBadge, when, wrappable } from "./parts.js";

export function remark(change) {
  if (change.waits_for) return `waits for ${change.waits_for}`;
  return change.reason ?? (change.accepted && `accepted: ${change.accepted}`);
}

/** The registry calls every change that shipped "live", also one that retired its name or has since been replaced. */
export function outcomeBadge({ state, version }, liveVersion) {
  if (state !== "live") return stateBadge(state);
  return stateBadge(!version ? "retired" : version === liveVersion ? "live" : "was live");
}

export function versionBadge({ version, live }) {
  if (!live) return badge(`version ${version}, retired`, "warm");
  return version === live ? badge(`version ${version}, live`, "good") : badge(`version ${version}, not live`, "warm");
}

/** How a request names the version that a page shows. */
export const referenceOf = ({ name, version, live }) => (version === live ? name : `${name}@${version}`);

/** What a reader has to know first: that another version is live, or that the last change did not ship. */
export function notices({ kind, name, version, live, changes }) {
  const last = changes.at(-1);
  return [
    live && version !== live && html("p.caution", null, `This is version ${version}. `, link(kind, name, `Version ${live} is live.`)),
    last?.state === "rejected" && fault(`The last change was rejected. ${last.reason}`),
  ];
}

/** As `git describe --dirty` marks it. */
const commitOf = ({ commit, dirty }) => commit && html("code", { title: commit }, commit.slice(0, 10), dirty && "-dirty");

/** How the version that is shown differs from the one that it replaced. */
function diffCard({ version, versions }) {
  const diff = version !== versions[0].version && versions.find((row) => row.version === version)?.diff;
  if (!diff) return null;
  const line = (text) => html({ "-": "del", "+": "ins" }[text[0]] ?? "div", null, text);
  return card(`What version ${version} changed`, null, html("pre.definition.diff", null, diff.split("\n").map(line)));
}

function changesCard(item) {
  const columns = [
    ["Change", (row) => [row.action, row.version && ` @${row.version}`, html("div.reason", null, remark(row))]],
    ["Outcome", (row) => outcomeBadge(row, item.live)],
    ["Release", (row) => row.release, "extra"],
    ["By", (row) => [row.author, html("div.reason", null, commitOf(row))], "extra"],
    ["When", (row) => when(row.queued_at)],
  ];
  return card("Changes", null, pagedTable("changes", columns, item.changes.toReversed(), 10));
}

/** The versions and the changes, newest first. */
export function historyCards(item) {
  const columns = [
    ["Version", (row) => link(item.kind, `${item.name}@${row.version}`, `@${row.version}`)],
    ["State", (row) => (row.live ? badge("live", "good") : badge("not live"))],
    ["Declared at", (row) => [row.place, html("div.reason", null, commitOf(row))], "code loose"],
  ];
  const versions = pagedTable("versions", columns, item.versions.toReversed(), 10);
  return [diffCard(item), html("div.pair.uneven", null, changesCard(item), card("Versions", null, versions))];
}

/** The page of a name that has been rejected, or is still in the queue, and has no version. */
export function unreleasedPage(item) {
  const title = [html("span.code", null, wrappable(item.name)), stateBadge(item.changes.at(-1).state)];
  return [heading(title, note(`No version of this ${item.kind} has been live.`)), notices(item), changesCard(item)];
}
