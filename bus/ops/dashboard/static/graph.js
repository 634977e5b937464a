// Who delegates to whom: callers on the left, and each agent to the right of those that call it.

import { h } from "./dom.js";
import { compact, count, sum } from "./format.js";
import { href } from "./place.js";

const NODE = { width: 148, height: 44 };
const GAP = { x: 96, y: 16 };
const LONGEST_NAME = 15;

// Gives each name its column. An edge that closes a loop has no say in that.
function columnsOf(edges) {
  const from = (name) => edges.filter((edge) => edge.caller === name).map((edge) => edge.agent);
  const order = [];
  const seen = new Set();
  const visit = (name) => {
    if (seen.has(name)) return;
    seen.add(name);
    from(name).forEach(visit);
    order.unshift(name);
  };
  const callers = edges.map((edge) => edge.caller);
  [...callers.filter((name) => !edges.some((edge) => edge.agent === name)), ...callers].forEach(visit);
  const column = new Map(order.map((name) => [name, 0]));
  order.forEach((name, n) => {
    for (const next of from(name).filter((each) => order.indexOf(each) > n)) {
      column.set(next, Math.max(column.get(next), column.get(name) + 1));
    }
  });
  return column;
}

// An edge that skips a column gets an empty place in it, so that it never runs behind a node.
function layout(edges) {
  const columns = [];
  const add = (column, name) => {
    const place = { name, column, after: [] };
    (columns[column] ??= []).push(place);
    return place;
  };
  const nodes = new Map([...columnsOf(edges)].sort().map(([name, column]) => [name, add(column, name)]));
  const routes = edges.map((edge) => {
    const [first, last] = [nodes.get(edge.caller), nodes.get(edge.agent)];
    const route = [first];
    for (let column = first.column + 1; column < last.column; column++) route.push(add(column));
    route.push(last);
    if (last.column > first.column) route.slice(1).forEach((place, n) => place.after.push(route[n]));
    return route;
  });
  const room = (place) => (place.name === undefined ? 8 : NODE.height) + GAP.y;
  const height = Math.max(...columns.map((places) => sum(places.map(room))));
  const pull = (place) => sum(place.after.map((each) => each.y)) / (place.after.length || 1);
  for (const places of columns) {
    let y = (height - sum(places.map(room))) / 2;
    for (const place of places.sort((a, b) => pull(a) - pull(b))) {
      Object.assign(place, { x: place.column * (NODE.width + GAP.x), y: y + room(place) / 2 });
      y += room(place);
    }
  }
  return { nodes, routes, height, width: columns.length * (NODE.width + GAP.x) - GAP.x };
}

// An edge that leads back runs along the `floor`, beneath every node.
function link(edge, route, busiest, floor) {
  const [first, last] = [route[0], route.at(-1)];
  const x = first.x + NODE.width;
  const curves = route.slice(1).map((to, n) => {
    const middle = to.x - GAP.x / 2;
    return `C${middle} ${route[n].y} ${middle} ${to.y} ${to.x - 7} ${to.y}` + (to === last ? "" : `H${to.x + NODE.width}`);
  });
  const isBack = last.column <= first.column;
  const dip = first === last ? first.y + (NODE.height + GAP.y) / 2 : floor;
  const loop = `q18 0 18 10V${dip - 10}q0 10 -18 10H${last.x - 6}q-18 0 -18 -10V${last.y + 10}q0 -10 17 -10`;
  const label = isBack ? { x: (x + last.x) / 2, y: dip + 4 } : { x: x + GAP.x / 2, y: (first.y + route[1].y) / 2 + 4 };
  return h("g.edge", { key: `${edge.caller} ${edge.agent}`, class: edge.failed > edge.tasks / 4 && "failing" },
    h("title", `${edge.caller} gave ${edge.agent} ${count(edge.tasks, "task")}; ${edge.failed} failed`),
    h("path.line", { d: `M${x} ${first.y}${isBack ? loop : curves.join("")}`, "stroke-width": 1 + 3 * Math.sqrt(edge.tasks / busiest) }),
    h("path.head", { d: `M${last.x} ${last.y}l-8 -5v10z` }),
    h("text", label, compact(edge.tasks)));
}

function node({ name, x, y }, agent) {
  const tone = !agent ? "idle" : !agent.live || agent.problem ? "bad" : agent.status === "serving" ? "good" : "warn";
  const load = agent && (agent.stuck ? `${compact(agent.stuck)} stuck` : `${compact(agent.open)} open`);
  const note = !agent ? "not an agent" : ["offline", "paused"].includes(agent.status) ? `${agent.status} · ${load}` : load;
  return h("a.node", { key: name, class: agent ? tone : "outside", href: agent && href({ view: "tasks", agent: name }) },
    h("title", name),
    h("rect", { x, y: y - NODE.height / 2, ...NODE, rx: 8 }),
    h("circle", { class: tone, cx: x + 15, cy: y - 7, r: 3.5 }),
    h("text.name", { x: x + 26, y: y - 3 }, name.length > LONGEST_NAME ? `${name.slice(0, LONGEST_NAME - 1)}…` : name),
    h("text.load", { class: agent?.stuck > 0 && "stuck", x: x + 26, y: y + 13 }, note));
}

export function graph(edges, agents) {
  const { nodes, routes, width, height } = layout(edges);
  const busiest = Math.max(...edges.map((edge) => edge.tasks));
  const margin = routes.some((route) => route.at(-1).column <= route[0].column) ? 28 : 2;
  const across = width + 2 * margin;
  const size = { viewBox: `${-margin} 0 ${across} ${height + margin}`, style: `max-width:${across}px;min-width:${across * 0.72}px` };
  return h("div.scroll.padded", h("svg.graph", size,
    edges.map((edge, n) => link(edge, routes[n], busiest, height + 14)),
    [...nodes.values()].map((place) => node(place, agents.find((agent) => agent.name === place.name)))));
}
