// Parts of a page that keep themselves up to date.

import { call } from "./api.js";
import { fill, html, keepingFocus } from "./dom.js";
import { fault } from "./parts.js";
import { latestStatus, listen } from "./state.js";

/** It differs once a change has been queued or has ended. */
function stampOf(status) {
  const releases = status?.releases.value;
  return releases && [releases.release, releases.queued, releases.recent[0]?.id].join();
}

/** Drawing the same text again would drop what the reader has selected. */
export function redraw(element, content) {
  const fresh = html("div", null, content);
  if (fresh.textContent !== element.textContent) keepingFocus(element, () => fill(element, [...fresh.childNodes]));
}

/**
 * Awaits `refresh`, and calls it again whenever the registry has changed, or with `always` after every poll.
 * The element that it returns says when a later call has failed. That call is repeated after the next poll.
 */
export async function refreshing(refresh, signal, { always = false } = {}) {
  const warning = html("div.stack");
  let shown = stampOf(latestStatus());
  let isBusy = false;
  await refresh();
  async function onstatus(status) {
    const stamp = stampOf(status);
    if (isBusy || (stamp === shown && !always)) return;
    isBusy = true;
    try {
      await refresh();
      shown = stamp;
      fill(warning);
    } catch (error) {
      redraw(warning, fault(`This page may be out of date. ${error.message}`));
    }
    isBusy = false;
  }
  listen("status", onstatus, signal);
  return warning;
}

/** What `draw` makes of a route's answer, drawn again when a release or a rejection has changed that. */
export async function followingReleases(path, draw, signal) {
  const body = html("div.stack");
  let shown;
  async function refresh() {
    const answer = await call(path, { signal });
    const text = JSON.stringify(answer);
    if (text !== shown) keepingFocus(body, () => fill(body, draw(answer)));
    shown = text;
  }
  return [await refreshing(refresh, signal), body];
}

/** What `draw` makes of the status, after every poll. */
export function followingStatus(status, draw, signal) {
  const body = html("div.stack", null, draw(status));
  listen("status", (latest) => redraw(body, draw(latest)), signal);
  return body;
}
