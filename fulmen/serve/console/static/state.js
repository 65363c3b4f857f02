// What all pages share: the catalog of the plan, and the latest status.

import { call } from "./api.js";

const POLL_MILLISECONDS = 1500;
// The server waits 3 s for its stores before it answers without them.
const STATUS_TIMEOUT_SECONDS = 6;

/** Fires "catalog", "status" and "lost", each with its news as the detail. */
const news = new EventTarget();
let catalog = null;
let status = null;
let polling = null;
let isRenewing = false;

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
const readStatus = (signal) => call("console/status", { signal, seconds: STATUS_TIMEOUT_SECONDS });
export const getStatus = async (signal) => status ?? readStatus(signal);

async function readCatalog() {
  const read = await call("console/catalog", { signal: polling?.signal });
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
  catalog = Promise.resolve(read);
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
    status = await readStatus(signal);
  } catch (error) {
    if (!signal.aborted) tell("lost", error.message);
    return;
  }
  tell("status", status);
  // Not during a rollout, when each answer may come from a replica with another plan.
  if (status.answered_by.release === status.releases.value?.release) renewCatalog(status.answered_by.release);
}

/** Polling goes on meanwhile, since a large catalog is slow. If it fails, the next poll tries again. */
async function renewCatalog(committed) {
  if (isRenewing) return;
  isRenewing = true;
  await getCatalog()
    .then(({ release }) => release === committed || readCatalog())
    .catch(({ message }) => polling && tell("lost", message));
  isRenewing = false;
}
