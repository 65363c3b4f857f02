// The list of sources and one source's page: their rows, freshness, lag, streams and batches.

import { call } from "./api.js";
import { fill, html } from "./dom.js";
import { redraw, refreshing } from "./follow.js";
import { ago, counted, duration, moment, number } from "./format.js";
import { address, badge, card, empty, fault, figures, heading, link, narrowed, note, pagedTable, properties, table, typeOf, when, wrappable } from "./parts.js";
import { facetTerm } from "./search.js";
import { getCatalog, latestStatus, listen } from "./state.js";

async function readSources(signal) {
  const { value, error } = await call("console/sources", { signal });
  if (error) throw new Error(`The sources cannot be read. ${error}`);
  return value;
}

/** By source: its live features and labels, and then the versions that live models pin. */
function readersIn({ features, pinned }) {
  const all = [...features, ...Object.entries(pinned).map(([name, sources]) => ({ name, sources, isPinned: true }))];
  const readers = new Map();
  for (const feature of all) {
    for (const source of feature.sources) (readers.get(source) ?? readers.set(source, []).get(source)).push(feature);
  }
  return readers;
}

function lagOf({ lag_seconds, rows, path }) {
  if (lag_seconds === null) return badge("unknown", "bad");
  if (lag_seconds > 0) return badge(`${duration(lag_seconds)} behind`, "warm");
  return rows ? badge("up to date", "good") : badge(path ? "backfill only" : "no rows");
}

function stateOf({ error, consumers }) {
  if (error) return badge("held up", "bad");
  return consumers ? badge("running", "good") : badge("no consumer", "warm");
}

function streamCard(stream) {
  const mending = html("code", null, `fulmen stream rejects ${stream.source} FILE`);
  return card(
    `Stream of ${stream.source}`,
    stateOf(stream),
    note(html("code", null, stream.url), ` · ${stream.format} · ${counted(stream.partitions, "partition")}`),
    stream.error && fault(stream.error),
    figures(
      ["Lag", stream.lag === null ? "Unknown" : number(stream.lag), stream.lag !== null && "messages"],
      ["Rate", number(Math.round(stream.rate)), "messages a second"],
      ["Read", number(stream.messages), `by ${counted(stream.consumers, "running consumer")}`],
      ["Set aside", number(stream.set_aside), `of ${number(stream.rejected)} ever`],
    ),
    stream.last_rejection && note(`The last bad message is at ${stream.last_rejection} To mend it: `, mending),
  );
}

const lagFault = (source) => source && fault(`The lag is unknown. ${source.error}`);

function drawList(sources, readers) {
  const columns = [
    ["Source", (row) => [link("source", row.name), html("div.summary", null, row.kind, row.stream && ", from a stream")]],
    ["Rows", (row) => number(row.rows), "right extra"],
    ["Newest row", (row) => row.newest && when(row.newest)],
    ["Last ingest", (row) => row.ingested_at && when(row.ingested_at), "extra"],
    ["Online store", lagOf, "tight"],
    ["Batches", (row) => number(row.batches), "right extra"],
    ["Features", (row) => number(readers.get(row.name)?.length ?? 0), "right extra"],
  ];
  const none = empty("No source is registered yet. Run ", html("code", null, "fulmen release"), ".");
  const registered = new Set(sources.map((source) => source.name));
  const unregistered = latestStatus()?.streams.value?.filter((stream) => !registered.has(stream.source)) ?? [];
  return [
    lagFault(sources.find((source) => source.error)),
    html("section.card", { "aria-label": "Sources" }, sources.length ? table(columns, sources) : none),
    sources.map(({ stream }) => stream && streamCard(stream)),
    unregistered.map(({ source }) => html("p.caution", null, `A stream feeds ${source}, which is not registered. Release it, or remove the stream.`)),
  ];
}

export async function sourcesPage({ signal }) {
  const body = html("div.stack");
  let readers = readersIn(await getCatalog());
  listen("catalog", (catalog) => (readers = readersIn(catalog)), signal);
  const refresh = async () => redraw(body, drawList(await readSources(signal), readers));
  const about = note("What the event log holds, and whether the online store has all of it. This page follows them.");
  return [heading("Sources", about), await refreshing(refresh, signal, { always: true }), body];
}

const filesOf = ({ files, file_count }) => [files.join("\n"), file_count > files.length && `\nand ${number(file_count - files.length)} more`];
const BATCHES = [
  ["Batch", (row) => [html("span", null, row.batch), row.undone && badge("undone", "warm")], "tight"],
  ["Rows", (row) => number(row.rows), "right"],
  ["Files", (row) => html("div.reason", null, filesOf(row)), "wide extra"],
  ["When", (row) => when(row.at)],
];

function drawSource(source, { columns, options, last_batches }) {
  const { rows, batches, newest, ingested_at, lag_seconds, path } = source;
  const timed = (label, iso) => [label, iso ? ago(iso) : "None", iso && `${moment(iso)} UTC`];
  const cut = batches > last_batches.length && html("span.tally", null, `the last ${last_batches.length} of ${number(batches)}`);
  const typed = table([["Column", ([name]) => wrappable(name), "code loose"], ["Type", ([, type]) => typeOf(type), "right"]], columns);
  return [
    heading([html("span.code", null, wrappable(source.name)), badge(source.kind), lagOf(source)]),
    lagFault(source.error && source),
    figures(
      ["Rows", number(rows), options.updated_at ? "with every version" : options.deleted && "with the deletes"],
      timed("Newest row", newest),
      timed("Last ingest", ingested_at),
      ["Lag", lag_seconds === null ? "Unknown" : duration(lag_seconds), "of the online store"],
    ),
    source.stream && streamCard(source.stream),
    html(
      "div.pair.uneven",
      null,
      card("Batches", cut, last_batches.length ? pagedTable("batches", BATCHES, last_batches, 10) : empty("Nothing has been ingested.")),
      card("Declaration", null, properties({ ...options, ...(path && { path }) }), typed),
    ),
  ];
}

function readersCard(name, readers = []) {
  const columns = [
    ["Feature", (row) => [link("feature", row.name), row.is_label && badge("label", "busy"), row.isPinned && badge("pinned", "warm")], "wide"],
    ["Type", (row) => row.type && typeOf(row.type), "right"],
  ];
  if (!readers.length) return card("Features", null, empty("No live feature reads it."));
  const [filter, list] = narrowed("readers", readers, (rows) => pagedTable("readers", columns, rows, 25));
  const search = html("a", { href: address("features", { q: facetTerm("source", name) }) }, "Search among them");
  return card("Features", filter, note(`It is read by ${counted(readers.length, "feature")}. `, search), list);
}

export async function sourcePage({ name, signal }) {
  const [body, readers] = [html("div.stack"), html("div.stack")];
  async function refresh() {
    const [page, sources] = await Promise.all([call(`console/sources/${encodeURIComponent(name)}`, { signal }), readSources(signal)]);
    // The list may be half a second older than the page.
    const source = sources.find((listed) => listed.name === name);
    if (!source) throw new Error(`${name} has only just been registered.`);
    redraw(body, drawSource(source, page));
  }
  const showReaders = (catalog) => fill(readers, readersCard(name, readersIn(catalog).get(name)));
  const warning = await refreshing(refresh, signal, { always: true });
  showReaders(await getCatalog());
  listen("catalog", showReaders, signal);
  return [warning, body, readers];
}
