// Describes elements, and brings the page in line with a description by changing only what differs,
// so that a refresh keeps focus and typed text. Strings only ever become text nodes.

const SVG = "http://www.w3.org/2000/svg";
const described = new WeakMap();

// h("a.quiet", {href}, "text", [more]). A `key` prop names an element among its siblings.
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const hasProps = rest[0]?.constructor === Object && !rest[0].tag;
  const props = { ...(hasProps ? rest.shift() : {}) };
  props.class = [...classes, props.class].filter(Boolean).join(" ") || null;
  return { tag, props, children: rest };
}

export function render(parent, ...content) {
  const wanted = content.flat(Infinity).filter((each) => each != null && each !== false && each !== "");
  const spare = new Map();
  for (const node of parent.childNodes) {
    const name = identity(described.get(node));
    spare.has(name) ? spare.get(name).push(node) : spare.set(name, [node]);
  }
  const nodes = wanted.map((each) => update(spare.get(identity(each))?.shift() ?? create(parent, each), each));
  for (const node of [...spare.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    // Moving an element takes its focus away, so the others move around it.
    if (node === next || node.contains(document.activeElement)) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function identity(each) {
  return each?.tag ? `${each.tag} ${each.props.key ?? ""}` : "text";
}

function create(parent, each) {
  if (!each.tag) return document.createTextNode("");
  const drawn = each.tag === "svg" || parent.namespaceURI === SVG;
  return drawn ? document.createElementNS(SVG, each.tag) : document.createElement(each.tag);
}

function update(node, each) {
  if (!each.tag) {
    if (node.data !== String(each)) node.data = each;
    return node;
  }
  const before = described.get(node)?.props ?? {};
  described.set(node, each);
  render(node, each.children);
  for (const name of Object.keys({ ...before, ...each.props })) {
    const value = each.props[name];
    if (name !== "key" && value !== before[name]) set(node, name, value);
  }
  return node;
}

function set(node, name, value) {
  if (name.startsWith("on") || name === "checked") node[name] = value ?? null;
  else if (name === "value") node.value = value ?? "";
  else if (name === "style") node.style.cssText = value ?? ""; // The policy forbids the attribute.
  else if (value == null || value === false) node.removeAttribute(name);
  else node.setAttribute(name, value === true ? "" : value);
}
