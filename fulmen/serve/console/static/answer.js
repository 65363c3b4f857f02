// The answer to a request that was tried.

import { token } from "./api.js";
import { html } from "./dom.js";
import { counted, exact, moment, number } from "./format.js";
import { badge, card, fault, link, narrowed, note, pagedTable, table } from "./parts.js";

const MAX_CHARACTERS = 2000;

/** Candidates' values stand side by side, so a fraction among them shows six digits, and all on hovering. */
function shown(value, isFailed, isRounded = false) {
  if (value === null) return isFailed ? badge("not ready", "bad") : html("span.null", null, "null");
  if (isRounded && typeof value === "number" && !Number.isInteger(value)) {
    return html("span", { title: value }, Number(value.toPrecision(6)));
  }
  const text = exact(value);
  return text.length > MAX_CHARACTERS ? `${text.slice(0, MAX_CHARACTERS)}…` : text;
}

function cell({ value, cause, mayVary }, count) {
  // JSON does not tell a list of candidates' values from a value that is a list. The form does.
  if (!mayVary || !Array.isArray(value) || value.length !== count) return shown(value, cause !== undefined);
  // Nor does it tell for which candidates a feature failed, unless only one is null.
  const isSure = value.filter((item) => item === null).length === 1;
  const each = (item) => (item === null && cause !== undefined && !isSure ? badge("null or not ready", "bad") : shown(item, cause !== undefined, true));
  return html("ol.each", null, value.map((item) => html("li", null, each(item))));
}

function command(path, body) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const header = token.get() ? ' -H "Authorization: Bearer $FULMEN_TOKEN"' : "";
  const url = new URL(`v1/${path}`, location.href).href;
  return html("pre.definition", null, `curl ${quoted(url)}${header} -d ${quoted(JSON.stringify(body))}`);
}

function scoreCard({ path, body, outputs, error }) {
  if (error) return card("Score", null, fault(error.message));
  const count = body.candidates?.length;
  const value = ([, rows]) => (count === undefined ? shown(rows[0], false) : cell({ value: rows, mayVary: true }, count));
  return card("Score", null, table([["Output", ([name]) => name, "code"], ["Value", value, "code value"]], Object.entries(outputs)), command(path, body));
}

/** `sent` has the answer, the body, how long it took, any score, and what the form knew of the columns. */
export const answerCards = (sent) => [sent.score && scoreCard(sent.score), featuresCard(sent)];

function featuresCard({ answer: { plan, at, features, errors }, body, milliseconds, per_candidate, pins }) {
  const causes = new Map(Object.entries(errors));
  const varying = new Set(per_candidate);
  const versions = new Map(Object.entries(pins));
  const rows = Object.entries(features).map(([name, value]) => ({ name, value, cause: causes.get(name), mayVary: varying.has(name) }));
  const columns = [
    ["Feature", (row) => [link("feature", versions.get(row.name) ?? row.name, row.name), html("div.reason", null, row.cause)]],
    ["Value", (row) => cell(row, body.candidates?.length), "code value"],
  ];
  const [filter, list] = narrowed("answer", rows, (left) => pagedTable("answer", columns, left));
  const showFailed = () => {
    filter.value = "not ready";
    filter.dispatchEvent(new Event("input"));
  };
  const properties = { type: "button", title: "Show only these", onclick: showFailed };
  const failed = causes.size > 0 && [", ", html("button.badge.bad", properties, `${number(causes.size)} not ready`)];
  const about = note(counted(rows.length, "feature"), failed, ` as of ${moment(at)} UTC, from plan `, html("code", null, plan), `, in ${Math.ceil(milliseconds)} ms there and back.`);
  return card("Answer", filter, about, list, command("features", body));
}
