// The list of models, and one model's page.

import { fill, html } from "./dom.js";
import { followingReleases } from "./follow.js";
import { bytes, cost, number, percent } from "./format.js";
import { historyCards, notices, referenceOf, unreleasedPage, versionBadge } from "./history.js";
import { address, badge, card, empty, figures, heading, link, narrowed, note, pagedTable, properties, typeOf } from "./parts.js";
import { getCatalog, listen } from "./state.js";

const MAX_PATTERNS = 6;
const MODELS = [
  ["Model", (model) => [link("model", model.name), model.has_score && badge("ONNX")], "wide"],
  ["Columns", (model) => number(model.columns), "right"],
  ["Per candidate", (model) => number(model.per_candidate), "right extra"],
  ["Nodes", (model) => number(model.nodes), "right extra"],
  ["Estimated cost", (model) => cost(model.cost), "right"],
];
const COLUMNS = [
  ["#", (column) => number(column.place), "right tight"],
  ["Feature", (column) => link("feature", column.pinned ? `${column.name.split("@")[0]}@${column.version}` : column.name, column.name), "wide"],
  ["Type", (column) => typeOf(column.type), "extra"],
  ["Version", (column) => [column.pinned && badge("pinned", "warm"), " ", column.version], "right"],
];

export async function modelsPage({ signal }) {
  const list = html("section.card");
  const none = empty("No model is live. Declare one with ", html("code", null, 'fm.model("ranker", features=[...])'), " and release it.");
  const show = ({ models }) => fill(list, models.length ? pagedTable("models", MODELS, models) : none);
  show(await getCatalog());
  listen("catalog", show, signal);
  return [heading("Models", note("A model is an ordered list of features, and checks each change to one of them.")), list];
}

function weightsCard(name, onnx) {
  const facts = { file: onnx.file, size: bytes(onnx.bytes), "SHA-256": onnx.sha256, route: `POST /v1/models/${name}/predict` };
  return card("ONNX file", null, properties(facts));
}

function drawn(model) {
  if (!model.version) return unreleasedPage(model);
  const columns = model.columns.map((column, place) => ({ ...column, place }));
  const [filter, list] = narrowed("columns", columns, (rows) => pagedTable("columns", COLUMNS, rows, 25));
  const more = model.declared.length - MAX_PATTERNS;
  const declared = note("Declared as ", html("code", null, model.declared.slice(0, MAX_PATTERNS).join(", ")), more > 0 && ` and ${number(more)} more`);
  const attempt = model.live && html("a.button.primary", { href: address("try", { model: referenceOf(model) }) }, "Try it");
  return [
    heading([html("span.code", null, model.name), versionBadge(model)], declared, attempt),
    notices(model),
    figures(
      ["Columns", number(columns.length), `${number(columns.filter((column) => column.pinned).length)} pinned`],
      ["Shift allowed", model.max_shift, "standard deviations"],
      ["Change in nulls allowed", percent(model.max_null_change, 1)],
      ["Check of its own", model.check ? "Yes" : model.onnx && model.holdout ? "Its score" : "No", model.holdout ? `holdout ${model.holdout}` : "no holdout"],
    ),
    model.onnx && weightsCard(referenceOf(model), model.onnx),
    card("Columns", filter, list),
    historyCards(model),
  ];
}

export function modelPage({ name, signal }) {
  return followingReleases(`console/models/${encodeURIComponent(name)}`, drawn, signal);
}
