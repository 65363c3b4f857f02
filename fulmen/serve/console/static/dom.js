// Builds elements. Text only ever becomes a text node, so nothing that a user wrote is read as markup.

function filled(element, properties, children) {
  for (const [name, value] of Object.entries(properties ?? {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, children);
}

/** Replaces the children. Lists are flattened, and false, null and "" are left out. */
export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child !== false && child != null && child !== ""));
  return element;
}

/** `spec` is a tag and its classes, as in "span.badge.quiet". */
export function html(spec, properties, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = filled(document.createElement(tag), properties, children);
  element.classList.add(...classes);
  return element;
}

export function svg(tag, properties, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), properties, children);
}

/** Runs `redraw`, and gives the focus to what now stands in place of the control that had it, or else to one nearby. */
export function keepingFocus(element, redraw) {
  const controls = () => [...element.querySelectorAll("a, button:enabled, input")];
  const nameOf = (control) => control.ariaLabel ?? control.textContent;
  const before = document.activeElement;
  const hadFocus = element.contains(before);
  redraw();
  if (hadFocus) (controls().find((control) => nameOf(control) === nameOf(before)) ?? controls().at(-1))?.focus({ preventScroll: true });
}
