// A feature's graph, with the nodes that other features share marked.

import { fill, html, svg } from "./dom.js";
import { counted, number } from "./format.js";
import { layOut } from "./layout.js";
import { address, card, link, note, typeOf } from "./parts.js";

const NODE_HEIGHT = 46;
const PADDING = 11;
// Of the monospace font, at the sizes of a node's two lines.
const LETTER_WIDTH = 7.25;
const SMALL_LETTER_WIDTH = 6.4;
const MAX_LETTERS = 26;
const MARGIN = 8;
const MIN_SCALE = 0.75;
const MAX_SCALE = 1.15;

const captionOf = ({ caption }) => (caption.length > MAX_LETTERS ? `${caption.slice(0, MAX_LETTERS - 1)}…` : caption);
const sharingOf = ({ shared }) => (shared ? `+${number(shared)}` : "");

function sized(node) {
  const below = (node.type.length + sharingOf(node).length + 2) * SMALL_LETTER_WIDTH;
  return { ...node, width: Math.max(captionOf(node).length * LETTER_WIDTH, below) + 2 * PADDING, height: NODE_HEIGHT };
}

function drawEdge({ path, port }) {
  const [source, reader] = [path[0], path.at(-1)];
  // Operands enter in their order, from the top.
  const entry = reader.y + NODE_HEIGHT * ((port + 1) / (reader.inputs.length + 1) - 0.5);
  let [x, y] = [source.x + source.width, source.y];
  let outline = `M${x} ${y}`;
  for (const box of path.slice(1)) {
    const [middle, level] = [(x + box.x) / 2, box === reader ? entry : box.y];
    outline += `C${middle} ${y} ${middle} ${level} ${box.x} ${level}`;
    [x, y] = [box.x + box.width, level];
    if (box !== reader) outline += `H${x}`;
  }
  return svg("g", { class: "edge" }, svg("path", { d: outline }), svg("circle", { cx: reader.x, cy: entry, r: 2.5 }));
}

function drawNode(box, choose) {
  const properties = {
    class: `node ${box.shared ? "shared" : "own"}`,
    transform: `translate(${box.x} ${box.y - box.height / 2})`,
    tabindex: 0,
    role: "button",
    onclick: choose,
    onfocus: choose,
  };
  return svg(
    "g",
    properties,
    svg("title", null, box.text),
    svg("rect", { width: box.width, height: box.height, rx: 8 }),
    svg("text", { x: PADDING, y: 19 }, captionOf(box)),
    svg("text", { x: PADDING, y: 36, class: "small" }, box.type),
    svg("text", { x: box.width - PADDING, y: 36, class: "small sharing" }, sharingOf(box)),
  );
}

function describe(node) {
  const more = node.shared - node.sharers.length;
  const sharers = [node.sharers.map((name) => link("feature", name)), more > 0 && html("a", { href: address("features", { node: node.id }) }, `and ${number(more)} more`)];
  const sharing = node.shared ? `Computed once, for this and ${counted(node.shared, "other feature")}:` : "No other feature uses it.";
  return [html("div", null, html("code", null, node.text), " ", typeOf(node.type)), html("div.sharers", null, html("span", null, sharing), sharers)];
}

export function graphCard(feature) {
  const { boxes, edges, width, height } = layOut(feature.graph.map(sized));
  const detail = html("div.detail", { "aria-live": "polite" });
  const lines = edges.map(drawEdge);
  const shapes = boxes.map((box) =>
    drawNode(box, () => {
      shapes.forEach((shape, place) => shape.classList.toggle("chosen", boxes[place] === box));
      lines.forEach((line, place) => line.classList.toggle("chosen", edges[place].path.includes(box)));
      fill(detail, describe(box));
    }),
  );
  const whole = width + 2 * MARGIN;
  const style = { maxWidth: `${whole * MAX_SCALE}px`, minWidth: `${whole * MIN_SCALE}px` };
  const drawing = svg("svg", { viewBox: `${-MARGIN} ${-MARGIN} ${whole} ${height + 2 * MARGIN}`, style }, shapes, lines);
  const legend = html(
    "div.legend",
    { title: "Choose a node to see which features share it" },
    html("span.own", null, `${number(feature.nodes - feature.shared_nodes)} of its own`),
    html("span.shared", null, `${number(feature.shared_nodes)} shared with other features`),
  );
  const cut = boxes.length < feature.nodes && note(`These are the ${boxes.length} nodes nearest the output, of ${number(feature.nodes)}.`);
  const frame = html("div.graph", null, drawing);
  // A graph that does not fit opens at its output.
  const middle = (boxes.at(-1).y + MARGIN) / (height + 2 * MARGIN);
  requestAnimationFrame(() => frame.scrollTo(frame.scrollWidth, middle * frame.scrollHeight - frame.clientHeight / 2));
  return card("Graph", legend, frame, cut, detail, html("pre.definition", null, feature.definition));
}
