// Chooses the page from the address, and keeps the bar up to date.

import { access, token } from "./api.js";
import { fill, html } from "./dom.js";
import { featurePage } from "./feature.js";
import { ago, counted } from "./format.js";
import { enterVisit, forgetVisits, kept } from "./memory.js";
import { modelPage, modelsPage } from "./models.js";
import { fault, heading, note } from "./parts.js";
import { releasesPage } from "./releases.js";
import { requestPage } from "./request.js";
import { searchPage } from "./search.js";
import { sourcePage, sourcesPage } from "./sources.js";
import { listen, start, stop } from "./state.js";

const LISTS = new Map([["features", searchPage], ["models", modelsPage], ["sources", sourcesPage], ["releases", releasesPage], ["try", requestPage]]);
const ITEMS = new Map([["features", featurePage], ["models", modelPage], ["sources", sourcePage]]);
const NO_SUCH_PAGE = "The console has no such page.";

const main = document.querySelector("main");
const pulse = document.querySelector("#pulse");
const lost = document.querySelector("#lost");
const signOut = document.querySelector("#sign-out");
let visit = new AbortController();
let isSigningIn = false;
/** How far down the page that is drawn has been scrolled. */
let scrolled = {};

async function showPage() {
  if (isSigningIn) return;
  visit.abort();
  scrolled.y = scrollY;
  enterVisit();
  const { signal } = (visit = new AbortController());
  const [, given, name, query] = location.hash.match(/^#?\/?([^/?]*)\/?([^?]*)\??(.*)$/);
  const section = given || "features";
  for (const entry of document.querySelectorAll("nav a")) {
    entry.ariaCurrent = entry.hash === `#/${section}` ? "page" : null;
  }
  main.ariaBusy = "true";
  let content;
  try {
    const page = (name ? ITEMS : LISTS).get(section);
    if (!page) throw new Error(NO_SUCH_PAGE);
    content = await page({ name: decodeURIComponent(name), query: new URLSearchParams(query), signal });
  } catch (error) {
    content = errorPage(error instanceof URIError ? NO_SUCH_PAGE : error.message);
  }
  if (signal.aborted) return;
  fill(main, content).ariaBusy = "false";
  document.title = [main.querySelector("h1")?.firstChild.textContent, "Fulmen"].filter(Boolean).join(" · ");
  scrolled = kept("scrolled", { y: 0 });
  scrollTo(0, scrolled.y);
  // So that Tab goes on from the new page, and a screen reader starts there.
  (main.querySelector("#search") ?? main).focus({ preventScroll: true });
}

function errorPage(cause) {
  const ways = [html("a.button", { href: "#/features" }, "All features"), html("button", { type: "button", onclick: showPage }, "Try again")];
  return [heading("This page cannot be shown"), fault(cause), html("div.actions", null, ways)];
}

function begin() {
  isSigningIn = false;
  signOut.hidden = !token.get();
  start();
  showPage();
}

function askForToken(cause) {
  if (isSigningIn) return;
  isSigningIn = true;
  visit.abort();
  stop();
  token.forget();
  forgetVisits();
  pulse.hidden = lost.hidden = signOut.hidden = true;
  fill(document.querySelector("#project"));
  // A header takes no other characters.
  const input = html("input", { type: "password", required: true, pattern: "\\s*[!-~]+\\s*", autocomplete: "off" });
  const onsubmit = (event) => {
    event.preventDefault();
    token.set(input.value.trim());
    begin();
  };
  const advice = note("Create one with ", html("code", null, "fulmen token create NAME"), ". It is kept until this tab closes.");
  const form = [html("label.field", null, "Token", input), cause && fault(cause), html("button.primary", null, "Sign in")];
  fill(main, html("form.card.sign-in", { onsubmit }, html("h1", null, "This server needs a token"), advice, form));
  main.ariaBusy = "false";
  input.focus();
}

function showPulse(tone, text) {
  Object.assign(pulse, { hidden: false, className: tone, textContent: text });
}

listen("catalog", ({ project }) => fill(document.querySelector("#project"), project));
listen("lost", (cause) => {
  showPulse("bad", "No answer");
  fill(lost, `${cause} What is shown may be out of date.`).hidden = false;
});
listen("status", ({ answered_by, releases, replicas, streams }) => {
  lost.hidden = true;
  for (const time of main.querySelectorAll("time")) {
    if (time.textContent !== ago(time.dateTime)) time.textContent = ago(time.dateTime);
  }
  const silent = replicas.value?.filter((replica) => replica.is_silent).length;
  const heldUp = streams.value?.filter((stream) => stream.error).length;
  const queued = releases.value?.queued;
  const { release } = releases.value ?? answered_by;
  const facts = [release ? `Release ${release}` : "No release yet", replicas.value && counted(replicas.value.length, "replica")];
  const tone = releases.error || replicas.error || silent || heldUp ? "bad" : queued ? "busy" : "good";
  facts.push(silent && `${silent} not responding`, queued && `${queued.toLocaleString("en-US")} queued`, heldUp && `${counted(heldUp, "stream")} held up`);
  showPulse(tone, facts.filter(Boolean).join(" · "));
});
access.addEventListener("refused", (event) => askForToken(event.detail));
signOut.addEventListener("click", () => askForToken());
addEventListener("hashchange", showPage);
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.ctrlKey || event.metaKey || event.target.matches("input, textarea, select")) return;
  event.preventDefault();
  const search = main.querySelector("#search");
  if (search) search.focus();
  else location.hash = "#/features";
});
history.scrollRestoration = "manual";
begin();
