// Bars over time. A layer is {name, tone, values}, and layers are stacked.

import { h } from "./dom.js";
import { clock, compact, number, sum } from "./format.js";

const totals = (layers) => layers[0].values.map((_, n) => sum(layers.map((layer) => layer.values[n] ?? 0)));

function bars(layers, top) {
  const below = layers[0].values.map(() => 0);
  return layers.map(({ tone, values }) => {
    const shapes = values.map((value, n) => {
      if (!value) return "";
      const height = Math.max((100 * value) / top, 2);
      below[n] += height;
      return `M${n + 0.14} ${100 - below[n]}h0.72v${height}h-0.72z`;
    });
    return h("path", { class: tone, d: shapes.join("") });
  });
}

function canvas(kind, label, layers, ...content) {
  const viewBox = `0 0 ${layers[0].values.length} 100`;
  return h("svg", { class: kind, viewBox, preserveAspectRatio: "none", role: "img", "aria-label": label }, content);
}

export const spark = (label, layers) => canvas("spark", label, layers, bars(layers, Math.max(1, ...totals(layers))));

// For a level, where bars are for a rate. A null is a time with no reading.
export function area(label, tone, values) {
  const top = 1.25 * Math.max(1, ...values);
  const steps = (close) => values.map((value, n) => (value ? `M${n} ${100 - (100 * value) / top}h1${close}` : "")).join("");
  return canvas("spark", label, [{ values }],
    h("path.area", { class: tone, d: steps("V100h-1z") }), h("path.level", { class: tone, d: steps("") }));
}

// An even number with few digits, so that the middle line is a round one too.
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return [2, 4, 6, 8, 10].map((each) => each * power).find((each) => each >= value);
}

export function chart(label, layers, start, step) {
  const heights = totals(layers);
  const top = roundUp(Math.max(...heights));
  const time = (n) => clock(start + n * step, step < 60);
  const tips = heights.map((_, n) => h("rect.tip", { x: n, width: 1, height: 100 },
    h("title", [time(n), ...layers.map(({ name, values }) => `${number(values[n])} ${name}`)].join("\n"))));
  return h("div.chart",
    h("div.y", [top, top / 2, 0].map((value) => h("span", compact(value)))),
    canvas("plot", label, layers, h("path.grid", { d: `M0 0h${heights.length}M0 50h${heights.length}` }), bars(layers, top), tips),
    h("div.x", h("span", time(0)), h("span", time(heights.length / 2)), h("span", "now")));
}

export const legend = (layers) => layers.map(({ name, tone }) => h("span.legend", h("i.dot", { class: tone }), name));
