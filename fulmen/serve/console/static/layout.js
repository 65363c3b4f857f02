// Places a graph from left to right: each node in the column before its first reader, with few crossings.

const COLUMN_GAP = 38;
const ROW_GAP = 14;
const SWEEPS = 8;

const mean = (numbers) => numbers.reduce((sum, one) => sum + one, 0) / numbers.length;

/**
 * `nodes` have an id, inputs, is_ordered, a width and a height. Each comes after its inputs, so the output is the last.
 * Returns a box for each, and for each edge the boxes that it runs through. A box's y is its middle.
 */
export function layOut(nodes) {
  const boxes = new Map(nodes.map((node) => [node.id, { ...node, column: 0, before: [], after: [] }]));
  for (const node of nodes.toReversed()) {
    for (const id of node.inputs) boxes.get(id).column = Math.max(boxes.get(id).column, boxes.get(node.id).column + 1);
  }
  const edges = [...boxes.values()].flatMap((box) => box.inputs.map((id, port) => ({ port, path: route(boxes.get(id), box) })));
  const columns = inColumns(boxes.get(nodes.at(-1).id));
  for (let sweep = 0; sweep < SWEEPS; sweep++) {
    for (const column of columns.slice(1)) settle(column, "after");
    for (const column of columns.toReversed()) settle(column, "before");
  }
  const all = columns.flat();
  const top = all.reduce((least, box) => Math.min(least, box.y - box.height / 2), Infinity);
  let x = 0;
  for (const column of columns.toReversed()) {
    const width = Math.max(...column.map((box) => box.width));
    for (const box of column) Object.assign(box, { x, width, y: box.y - top });
    x += width + COLUMN_GAP;
  }
  // Where the order of operands means nothing, the edges enter as they come, and so do not cross.
  for (const [reader, own] of Map.groupBy(edges, ({ path }) => path.at(-1))) {
    if (reader.is_ordered) continue;
    own.sort((one, other) => one.path.at(-2).y - other.path.at(-2).y).forEach((edge, port) => (edge.port = port));
  }
  const height = all.reduce((most, box) => Math.max(most, box.y + box.height / 2), 0);
  return { boxes: [...boxes.values()], edges, width: x - COLUMN_GAP, height };
}

/** An edge that skips columns gets a thin box in each, so that it crosses no node. Those of one source share them. */
function route(source, reader) {
  const path = [source];
  for (let column = source.column - 1; column > reader.column; column--) {
    const last = path.at(-1);
    last.lane ??= { column, width: 0, height: 0, before: [], after: [] };
    path.push(last.lane);
  }
  path.push(reader);
  for (const [place, box] of path.slice(1).entries()) {
    if (box.before.includes(path[place])) continue;
    box.before.push(path[place]);
    path[place].after.push(box);
  }
  return path;
}

/** Walking back from the output puts first operands above second ones. */
function inColumns(output) {
  const columns = [];
  const waiting = [output];
  while (waiting.length) {
    const box = waiting.pop();
    if (box.y !== undefined) continue;
    box.y = (columns[box.column] ??= []).push(box);
    waiting.push(...box.before.toReversed());
  }
  return columns;
}

/** Moves a column's boxes as near to their neighbours on one side as they get without touching. */
function settle(column, side) {
  for (const box of column) box.wish = box[side].length ? mean(box[side].map((other) => other.y)) : box.y;
  if (side === "after") column.sort((one, other) => one.wish - other.wish);
  // Boxes that would touch form a stack, which goes to the mean of their wishes.
  const stacks = [];
  let depth = 0;
  for (const box of column) {
    box.offset = depth + box.height / 2;
    depth += box.height + ROW_GAP;
    let stack = [box];
    const topOf = (boxes) => mean(boxes.map((one) => one.wish - one.offset));
    while (stacks.length && stacks.at(-1).top > topOf(stack)) stack = [...stacks.pop().boxes, ...stack];
    stacks.push({ boxes: stack, top: topOf(stack) });
  }
  for (const { boxes, top } of stacks) for (const box of boxes) box.y = top + box.offset;
}
