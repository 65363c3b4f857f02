// What all pages share: the catalog of the plan, and the latest status.

import { call } from "./api.js";

const POLL_MILLISECONDS = 1500;

/** Fires "catalog", "status" and "lost", each with its news as the detail. */
const news = new EventTarget();
let catalog = null;
let status = null;
let polling = null;

export function listen(kind, listener, signal) {
  news.addEventListener(kind, (event) => listener(event.detail), { signal });
}

function tell(kind, detail) {
  news.dispatchEvent(new CustomEvent(kind, { detail }));
}

export function getCatalog() {
  catalog ??= readCatalog().catch((error) => {
    catalog = null;
    throw error;
  });
  return catalog;
}

export const latestStatus = () => status;

async function readCatalog() {
  const read = await call("console/catalog");
  const columns = Object.entries(read.features);
  read.features = read.features.name.map((_, place) => {
    const feature = {};
    for (const [property, values] of columns) feature[property] = values[place];
    feature.lowerName = feature.name.toLowerCase();
    const kinds = [feature.is_label ? "label" : "", feature.per_candidate ? "candidate" : ""];
    const words = [feature.name, feature.summary, feature.owner, feature.type, ...feature.tags, ...feature.sources, ...kinds];
    feature.words = words.join("\n").toLowerCase();
    return feature;
  });
  tell("catalog", read);
  return read;
}

export function stop() {
  polling?.abort();
  catalog = status = polling = null;
}

export async function start() {
  const { signal } = (polling = new AbortController());
  while (!signal.aborted) {
    if (!document.hidden) await poll(signal);
    await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
  }
}

async function poll(signal) {
  try {
    status = await call("console/status", { signal });
    tell("status", status);
    // Not during a rollout, when each answer may come from a replica with another plan.
    const committed = status.releases.value?.release;
    if (status.answered_by.release === committed && (await getCatalog()).release !== committed) {
      catalog = Promise.resolve(await readCatalog());
    }
  } catch (error) {
    if (!signal.aborted) tell("lost", error.message);
  }
}
