// Calls to the server, with the token, and with 64-bit integers kept exact.

const TOKEN = "fulmen.token";
// A little longer than a server takes, by default, to give up on a request itself.
const TIMEOUT_SECONDS = 35;
const SECOND_TRY_SECONDS = 4;
const STRING_OR_NUMBER = /"[^"\\]*(?:\\.[^"\\]*)*"|-?\d[\d.eE+-]*/g;

/** Fires "refused" when the server wants another token. */
export const access = new EventTarget();

// For this tab alone, and until it closes.
export const token = {
  get: () => sessionStorage.getItem(TOKEN),
  set: (secret) => sessionStorage.setItem(TOKEN, secret),
  forget: () => sessionStorage.removeItem(TOKEN),
};

/** JSON.parse, but an integer that a Number would round becomes a BigInt. */
export function parseExactly(text) {
  if (!/[:,[]-?\d{16}/.test(text)) return JSON.parse(text);
  // Random, so that no user's text can pass for a marked integer.
  const mark = crypto.getRandomValues(new Uint32Array(4)).join("-");
  const marked = text.replace(STRING_OR_NUMBER, (part) =>
    /^-?\d+$/.test(part) && !Number.isSafeInteger(Number(part)) ? `"${mark}${part}"` : part,
  );
  return JSON.parse(marked, (_, value) =>
    typeof value === "string" && value.startsWith(mark) ? BigInt(value.slice(mark.length)) : value,
  );
}

/** A GET that has had no answer is sent again, since its replica may hang while others work. The first answer wins. */
async function fetchText(url, options) {
  const ended = new AbortController();
  const signal = AbortSignal.any([options.signal, ended.signal]);
  async function attempt() {
    // A browser holds back a request while the same one is under way, unless its cache is left out.
    const response = await fetch(url, { ...options, signal, cache: "no-store" });
    return [response, await response.text()];
  }
  let timer;
  const again = new Promise((resolve) => {
    if (!options.body) timer = setTimeout(() => resolve(attempt()), SECOND_TRY_SECONDS * 1000);
  });
  try {
    return await Promise.race([attempt(), again]);
  } finally {
    clearTimeout(timer);
    ended.abort();
  }
}

/** A GET, or a POST of `body`. Paths are relative, so that the console also works under a proxy's prefix. */
export async function call(path, { body, signal, seconds = TIMEOUT_SECONDS } = {}) {
  const secret = token.get();
  const headers = { Accept: "application/json", ...(secret && { Authorization: `Bearer ${secret}` }) };
  const post = body && { method: "POST", body: JSON.stringify(body) };
  const timeout = AbortSignal.timeout(seconds * 1000);
  let response, text;
  try {
    [response, text] = await fetchText(`v1/${path}`, { headers, signal: signal ? AbortSignal.any([signal, timeout]) : timeout, ...post });
  } catch (error) {
    if (signal?.aborted) throw error;
    throw new Error(timeout.aborted ? `The server has not answered within ${seconds} s.` : "The server cannot be reached.");
  }
  if (response.ok) return parseExactly(text);
  const cause = causeIn(text) ?? `The server answered ${response.status}.`;
  if ([401, 403].includes(response.status) && secret === token.get()) {
    access.dispatchEvent(new CustomEvent("refused", { detail: secret && cause }));
  }
  throw new Error(cause);
}

function causeIn(text) {
  try {
    const { detail } = JSON.parse(text);
    return typeof detail === "string" ? detail : null;
  } catch {
    // A proxy's own page.
    return null;
  }
}
