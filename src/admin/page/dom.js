// Changes the document in place, so that a refresh keeps the focus, the selection, scroll positions and open menus.
// Names come from the wire and from manifests, so they only ever become text nodes.

const $ = id => document.getElementById(id);

// These characters would reorder the figures that follow a name, so they are spelt out as the commands do it.
const textNode = text => new Text(text.replace(/[\u202a-\u202e\u2066-\u2069]/g, mark => `\\u{${mark.charCodeAt(0).toString(16)}}`));

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.filter(child => child !== "").map(child => child instanceof Node ? child : textNode(child)));
  return node;
}

// A node with a key stays the same node through refreshes, wherever it moves among its siblings.
function keyed(node, ...key) {
  node.dataset.key = JSON.stringify(key);
  return node;
}

// Makes the children of `parent` like `wanted`, and keeps every node that it can.
function patchChildren(parent, wanted) {
  const kind = node => node.dataset?.key ?? node.nodeName;
  const spare = new Map();
  for (const child of parent.childNodes) spare.set(kind(child), [...spare.get(kind(child)) ?? [], child]);
  const children = wanted.map(node => patch(spare.get(kind(node))?.shift(), node));
  for (const child of [...spare.values()].flat()) child.remove();
  // A node loses the focus when it is moved, so the others move round the one that has it.
  let next = parent.firstChild;
  for (const child of children) {
    if (child === next || child.contains(document.activeElement)) next = child.nextSibling;
    else parent.insertBefore(child, next);
  }
}

function patch(old, wanted) {
  if (!old) return wanted;
  if (old.isEqualNode(wanted)) return old;
  if (old instanceof Text) return Object.assign(old, {data: wanted.data});
  for (const name of old.getAttributeNames()) if (!wanted.hasAttribute(name)) old.removeAttribute(name);
  for (const {name, value} of wanted.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  patchChildren(old, [...wanted.childNodes]);
  return old;
}

function setText(id, text) {
  patchChildren($(id), text ? [textNode(text)] : []);
}

// A part of the page stands still while text in it is selected, since new text would end or change the selection.
function isPaused(part) {
  const selection = getSelection();
  const ranges = Array.from({length: selection.rangeCount}, (_, at) => selection.getRangeAt(at));
  return ranges.some(range => !range.collapsed && range.intersectsNode(part));
}

// Calls `draw` unless the part is paused. If the focused control goes away, Tab carries on from the part itself.
function redraw(id, draw) {
  const part = $(id);
  if (isPaused(part)) return;
  const focused = document.activeElement;
  const hadFocus = part.contains(focused);
  draw();
  if (hadFocus && !focused.getClientRects().length) part.focus({preventScroll: true});
}

// Each row is its `key` and its `cells`.
function fill(id, headings, rows, nothing) {
  const cell = tag => (content, at) => {
    const node = element(tag, "", ...[content].flat());
    node.dataset.heading = headings[at];
    return node;
  };
  const head = element("tr", "headings", ...headings.map(cell("th")));
  const lines = rows.map(({key, cells}) => keyed(element("tr", "", ...cells.map(cell("td"))), ...key));
  patchChildren($(id), rows.length ? [head, ...lines] : [element("tr", "", element("th", "", nothing))]);
}
