// A form that sends a request. Values go as text, which the server reads by their types, so none is rounded here.

import { answerCards } from "./answer.js";
import { call } from "./api.js";
import { fill, html, keepingFocus } from "./dom.js";
import { redraw } from "./follow.js";
import { kept } from "./memory.js";
import { card, empty, fault, heading, note, table, typeOf } from "./parts.js";
import { getCatalog, listen } from "./state.js";

const SAMPLED_CANDIDATES = 3;
const QUOTED = /^"(.*)"$/s;

/** An empty box leaves its field out. Quotes make text of what would mean something else. */
function valuesOf(fields, texts) {
  const given = fields.map(({ name }) => [name, texts.get(name) ?? ""]).filter(([, text]) => text !== "");
  return Object.fromEntries(given.map(([name, text]) => [name, text === "null" ? null : text.replace(QUOTED, "$1")]));
}

function textsOf({ fields }) {
  const spelt = (value) => (value === null ? "null" : ["", "null"].includes(value) || QUOTED.test(value) ? `"${value}"` : value);
  return new Map(Object.entries(fields).map(([name, value]) => [name, spelt(value)]));
}

function box(texts, name, label = name) {
  const oninput = ({ target }) => texts.set(name, target.value);
  return html("input.code", { value: texts.get(name), "aria-label": label, autocomplete: "off", spellcheck: "false", oninput });
}

const button = (text, onclick, label) => html("button", { type: "button", onclick, "aria-label": label }, text);

class Form {
  request = new Map();
  candidates = [new Map()];
  fields = [];
  examples = [];
  turn = 0;
  at = html("input.code", { placeholder: "now", autocomplete: "off" });
  element = html("div.stack");

  own(perCandidate) {
    return this.fields.filter((field) => field.per_candidate === perCandidate);
  }

  draw() {
    const field = ({ name, type }) => html("label.field", null, html("span", null, name, typeOf(type)), box(this.request, name));
    const at = html("label.field", null, html("span", null, "As of", typeOf("ISO time")), this.at);
    fill(this.element, this.own(false).map(field), at, this.own(true).length > 0 && this.drawCandidates());
  }

  drawCandidates() {
    const change = (candidates) => {
      this.candidates = candidates;
      keepingFocus(this.element, () => this.draw());
    };
    const columns = [
      ["Candidate", ([place]) => place, "tight"],
      ...this.own(true).map(({ name, type }) => [[name, typeOf(type)], ([place, texts]) => box(texts, name, `${name} of candidate ${place}`)]),
      ["", ([place]) => button("×", () => change(this.candidates.toSpliced(place, 1)), `Remove candidate ${place}`), "tight"],
    ];
    const add = button("Add a candidate", () => change([...this.candidates, new Map()]));
    return html("div.candidates", null, table(columns, [...this.candidates.entries()]), add);
  }

  fillFromRow() {
    const example = (ahead) => this.examples[(this.turn + ahead) % this.examples.length];
    this.request = textsOf(example(0));
    this.candidates = Array.from({ length: SAMPLED_CANDIDATES }, (_, ahead) => textsOf(example(ahead)));
    this.at.value = example(0).at;
    this.turn++;
    this.draw();
  }

  body() {
    const candidates = this.own(true).length ? this.candidates.map((texts) => valuesOf(this.own(true), texts)) : undefined;
    return { request: valuesOf(this.own(false), this.request), candidates, at: this.at.value.trim() || undefined };
  }
}

/** A request that gets no score still has its features shown, since they tell why. */
async function scoreOf({ model, ...body }, signal) {
  const path = `models/${encodeURIComponent(model)}/predict`;
  return { path, body, ...(await call(path, { body, signal }).catch((error) => ({ error }))) };
}

export async function requestPage({ query, signal }) {
  let catalog = await getCatalog();
  const visit = kept("try", { form: new Form(), model: query.get("model") ?? "", features: query.get("features") ?? "", sent: null });
  const { form } = visit;
  const [problem, outdated] = [html("div.stack"), html("div.stack")];
  const answer = html("div.stack", null, visit.sent ? answerCards(visit.sent) : card("Answer", null, empty("Send a request to see its features here.")));
  const model = html("select", { onchange: choose });
  const modelField = html("label.field", null, "Model", model);
  const oninput = () => (visit.features = features.value);
  const features = html("input.code", { value: visit.features, placeholder: "all, or names and globs", oninput, onchange: choose });
  const sample = button("Fill from a stored row", () => form.fillFromRow());
  const selection = () => (model.value ? { model: model.value } : { features: features.value.match(/[^\s,]+/g) ?? undefined });
  let latest;

  function showCatalog() {
    const models = new Set([...catalog.models.map(({ name }) => name), ...query.getAll("model"), visit.model].filter(Boolean));
    const option = (name) => html("option", { value: name, selected: name === visit.model }, name);
    fill(model, html("option", { value: "" }, "None"), [...models].map(option));
    modelField.hidden = models.size === 0;
    showAge();
    return choose();
  }

  function showAge() {
    const { sent } = visit;
    const isOld = sent && catalog.release !== sent.release && catalog.plan !== sent.answer.plan;
    redraw(outdated, isOld && html("p.caution", { role: "status" }, `Release ${catalog.release} has changed the plan since this answer. Send the request again.`));
  }

  async function choose() {
    visit.model = model.value;
    features.disabled = model.value !== "";
    const pairs = Object.entries(selection()).flatMap(([name, given = []]) => [given].flat().map((value) => [name, value]));
    const asked = (latest = call(`console/form?${new URLSearchParams(pairs)}`, { signal }).catch((error) => ({ error })));
    const { fields = form.fields, examples = [], error } = await asked;
    if (asked !== latest || signal.aborted) return;
    const isSame = JSON.stringify(fields) === JSON.stringify(form.fields) && form.element.hasChildNodes();
    Object.assign(form, { fields, examples });
    // The reader may be typing in it by now.
    if (!isSame) keepingFocus(form.element, () => form.draw());
    sample.disabled = examples.length === 0;
    fill(problem, error && fault(error.message));
  }

  async function onsubmit(event) {
    event.preventDefault();
    if (submit.ariaBusy === "true") return;
    // Disabling it would drop the focus.
    submit.ariaBusy = "true";
    // The selection may have changed just now, and the fields with it.
    const { per_candidate = [], pins = {}, has_score } = await latest;
    const body = { ...form.body(), ...selection() };
    const [started, { release }] = [performance.now(), catalog];
    try {
      const answered = await call("features", { body, signal });
      const milliseconds = performance.now() - started;
      const score = has_score && (await scoreOf({ ...body, at: answered.at }, signal));
      if (signal.aborted) return;
      visit.sent = { answer: answered, body, milliseconds, score, release, per_candidate, pins };
      fill(answer, answerCards(visit.sent));
    } catch (error) {
      if (signal.aborted) return;
      visit.sent = null;
      fill(answer, card("Answer", null, fault(error.message)));
    }
    submit.ariaBusy = "false";
    showAge();
    // On a narrow screen it stands below the form.
    if (answer.getBoundingClientRect().top > innerHeight / 2) answer.scrollIntoView();
  }

  function oncatalog(newest) {
    catalog = newest;
    showCatalog();
  }

  const submit = html("button.primary", null, "Send");
  listen("catalog", oncatalog, signal);
  await showCatalog();
  const inputs = html(
    "form.stack.request",
    { onsubmit },
    modelField,
    html("label.field", null, "Features", features),
    problem,
    form.element,
    note("An empty box leaves its field out. Write ", html("code", null, "null"), " for null, and ", html("code", null, '""'), " for empty text."),
    html("div.actions", null, submit, sample),
  );
  const about = note("It is a real request to ", html("code", null, "POST /v1/features"), ". A model with an ONNX file is also asked for its score.");
  return [heading("Try a request", about), html("div.pair.form", null, card("Request", null, inputs), html("div.stack", null, outdated, answer))];
}
