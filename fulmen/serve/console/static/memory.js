// What the reader has typed and turned to on each page of the tab's history, so that Back brings it again.
// It is held in memory, because the browser would write `history.state` to disk, and a form may name a person.

const MAX_VISITS = 30;

const visits = new Map();
let visit = new Map();

/** Call it when the address has changed. */
export function enterVisit() {
  const id = history.state?.visit ?? Math.random();
  history.replaceState({ visit: id }, "");
  visit = visits.get(id) ?? new Map();
  visits.delete(id);
  visits.set(id, visit);
  if (visits.size > MAX_VISITS) visits.delete(visits.keys().next().value);
}

export function forgetVisits() {
  visits.clear();
  visit = new Map();
}

/** The object that this visit keeps under a name. Change it in place. */
export function kept(name, initial) {
  if (!visit.has(name)) visit.set(name, initial);
  return visit.get(name);
}
