// Numbers, times and values as text.

export const number = (value) => value.toLocaleString("en-US");
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const moment = (iso) => `${iso.slice(0, 10)} ${iso.slice(11, 19)}`;

/** As days, or as times if it lies within one. */
export function span(since, until) {
  const [first, last] = [since.slice(0, 10), until.slice(0, 10)];
  return first === last ? `${first}, ${since.slice(11, 16)} to ${until.slice(11, 16)} UTC` : `${first} to ${last}`;
}

export function percent(part, whole) {
  const share = (100 * part) / whole;
  if (share > 0 && share < 0.1) return "<0.1%";
  return share > 99.9 && share < 100 ? ">99.9%" : `${Number(share.toFixed(1))}%`;
}

export function cost(nanoseconds) {
  const [size, unit] = nanoseconds >= 1e6 ? [1e6, "ms"] : nanoseconds >= 1e3 ? [1e3, "µs"] : [1, "ns"];
  return `${number(Number((nanoseconds / size).toPrecision(3)))} ${unit}`;
}

export function bytes(count) {
  const [size, unit] = count >= 1e6 ? [1e6, "MB"] : count >= 1e3 ? [1e3, "kB"] : [1, "bytes"];
  return `${number(Number((count / size).toPrecision(3)))} ${unit}`;
}

export function duration(seconds) {
  for (const [size, unit] of [[365.25 * 86400, "y"], [86400, "d"], [3600, "h"], [60, "min"], [1, "s"]]) {
    if (seconds >= size) return `${Math.floor(seconds / size)} ${unit}`;
  }
  return seconds ? `${Math.ceil(seconds * 1000)} ms` : "0 s";
}

export function ago(iso) {
  const seconds = Math.max(0, (Date.now() - Date.parse(iso)) / 1000);
  return seconds < 60 ? "just now" : `${duration(seconds)} ago`;
}

/** With every digit. */
export function exact(value) {
  if (Array.isArray(value)) return `[${value.map(exact).join(", ")}]`;
  if (value !== null && typeof value === "object") {
    return `{${Object.entries(value).map(([key, count]) => `${JSON.stringify(key)}: ${count}`).join(", ")}}`;
  }
  return typeof value === "string" ? JSON.stringify(value) : String(value);
}

/** For a chart: a fraction is rounded, and an integer never. */
export function brief(value) {
  if (typeof value === "string") return moment(value);
  if (typeof value === "bigint" || Number.isSafeInteger(value)) return number(value);
  const size = Math.abs(value);
  return size >= 1000 && size < 1e15 ? number(Math.round(value)) : String(Number(value.toPrecision(4)));
}
