// Each queue's depth over time. A backlog that nobody will take comes first.

import { spark } from "../charts.js";
import { h } from "../dom.js";
import { number } from "../format.js";
import { badge, figure, fix, heading, table, windowName, windowPicker } from "../parts.js";
import { href } from "../place.js";

const RECENT = 12; // The slots that a trend is taken over.

export function view({ queues, step }) {
  const sorted = queues.toSorted((a, b) => b.unserved - a.unserved || (b.ready > 0) - (a.ready > 0));
  return [
    heading("Queues", windowPicker()),
    h("section.card", table([
      ["Queue", nameOf, "fill"],
      ["Status", statusOf, "wide"],
      ["Ready", (queue) => figure(queue.ready, queue.unserved && "bad"), "number"],
      ["Consumers", (queue) => (queue.unserved ? h("span.bad", "0") : figure(queue.consumers)), "number"],
      [`Depth, last ${windowName()}`, depthOf, "wide"],
      ["Change per min", (queue) => trendOf(queue, step), "number wide"],
    ], sorted, (queue) => ({ key: queue.name, class: queue.unserved && "alarm" }))),
    h("p.faint", "The broker keeps no past depths, so these charts begin when the dashboard started."),
  ];
}

function nameOf(queue) {
  const link = queue.agent ? { view: "tasks", agent: queue.agent, state: "open" } : { view: "dead" };
  return [
    h("a.mono", { href: href(link) }, queue.name),
    queue.unserved && fix(`nobody reads this queue; start ${queue.agent} with \`bus run\``),
  ];
}

function statusOf({ unserved, kind, ready }) {
  if (unserved) return badge("no consumer", "bad");
  if (!ready) return h("span.faint", "empty");
  return kind === "dead" ? badge("dead letters", "warn") : badge("backlog", "info");
}

function depthOf({ name, unserved, kind, depths }) {
  return spark(`Depth of ${name}`, [{ tone: unserved ? "bad" : kind === "dead" ? "warn" : "accent", values: depths }]);
}

function trendOf({ depths, ready }, step) {
  const recent = depths.slice(-RECENT - 1, -1);
  const first = recent.findIndex((depth) => depth !== null);
  const change = first < 0 ? 0 : (ready - recent[first]) / (((recent.length - first) * step) / 60);
  return change ? `${change > 0 ? "+" : "−"}${number(Math.abs(change))}` : h("span.faint", "–");
}
