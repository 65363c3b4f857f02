// The list of models, and one model's page.

import { call } from "./api.js";
import { fill, html } from "./dom.js";
import { cost, number, percent } from "./format.js";
import { address, badge, card, empty, figures, heading, history, link, narrowed, note, pagedTable, typeOf, versionBadge } from "./parts.js";
import { getCatalog, listen } from "./state.js";

const MOST_PATTERNS = 6;
const MODELS = [
  ["Model", (one) => link("model", one.name), "wide"],
  ["Columns", (one) => number(one.columns), "right"],
  ["Per candidate", (one) => number(one.per_candidate), "right extra"],
  ["Nodes", (one) => number(one.nodes), "right extra"],
  ["Estimated cost", (one) => cost(one.cost), "right"],
];
const COLUMNS = [
  ["#", (one) => number(one.place), "right tight"],
  ["Feature", (one) => link("feature", one.name), "wide"],
  ["Type", (one) => typeOf(one.type), "extra"],
  ["Version", (one) => [one.pinned && badge("pinned", "warm"), " ", one.version], "right"],
];

export async function modelsPage({ signal }) {
  const list = html("section.card");
  const none = empty("No model is live. Declare one with ", html("code", null, 'fm.model("ranker", features=[...])'), " and release it.");
  const show = ({ models }) => fill(list, models.length ? pagedTable(MODELS, models) : none);
  show(await getCatalog());
  listen("catalog", show, signal);
  return [heading("Models", note("A model is an ordered list of features, and checks each change to one of them.")), list];
}

export async function modelPage({ name, signal }) {
  const model = await call(`console/models/${encodeURIComponent(name)}`, { signal });
  const label = model.version === model.live ? model.name : `${model.name}@${model.version}`;
  const columns = model.columns.map((column, place) => ({ ...column, place }));
  const [filter, list] = narrowed(columns, (rows) => pagedTable(COLUMNS, rows, 25));
  const more = model.declared.length - MOST_PATTERNS;
  const declared = note("Declared as ", html("code", null, model.declared.slice(0, MOST_PATTERNS).join(", ")), more > 0 && ` and ${number(more)} more`);
  const attempt = html("a.button.primary", { href: address("try", { model: label }) }, "Try it");
  return [
    heading([html("span.code", null, model.name), versionBadge(model)], declared, attempt),
    figures(
      ["Columns", number(columns.length), `${number(columns.filter((one) => one.pinned).length)} pinned`],
      ["Shift allowed", model.max_shift, "standard deviations"],
      ["Change in nulls allowed", percent(model.max_null_change, 1)],
      ["Check of its own", model.check ? "Yes" : "No", model.holdout ? `holdout ${model.holdout}` : "no holdout"],
    ),
    card("Columns", filter, list),
    history(model),
  ];
}
