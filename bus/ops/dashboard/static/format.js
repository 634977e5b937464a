// Numbers and times as people read them.

const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });

export const number = (value) => value.toLocaleString("en", { maximumFractionDigits: 1 });
export const compact = (value) => (value < 10_000 ? number(value) : COMPACT.format(value));
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const sum = (values) => values.reduce((total, value) => total + value, 0);
export const epoch = (iso) => Date.parse(iso) / 1000;
export const shortId = (id) => id.slice(0, 8);
export const sentence = (text) => text.replace(/^(it|the|a|no|there|this|nothing) /, (word) => word[0].toUpperCase() + word.slice(1));

export function span(seconds) {
  const whole = Math.floor(seconds);
  const two = (big, bigUnit, small, smallUnit) =>
    `${Math.floor(big)} ${bigUnit}` + (small >= 1 ? ` ${Math.floor(small)} ${smallUnit}` : "");
  if (seconds < 1) return `${Math.round(Math.max(0, seconds) * 1000)} ms`;
  if (seconds < 10) return `${Number(seconds.toFixed(1))} s`;
  if (seconds < 60) return `${whole} s`;
  if (seconds < 3600) return two(whole / 60, "min", whole % 60, "s");
  if (seconds < 86_400) return two(whole / 3600, "h", (whole % 3600) / 60, "min");
  return two(whole / 86_400, "d", (whole % 86_400) / 3600, "h");
}

export function ago(iso, now) {
  const seconds = Math.floor(epoch(now) - epoch(iso));
  return seconds < 1 ? "just now" : `${span(seconds).split(" ", 2).join(" ")} ago`;
}

export function clock(seconds, withSeconds = true) {
  const timeStyle = withSeconds ? "medium" : "short";
  return new Date(seconds * 1000).toLocaleTimeString("en-GB", { timeStyle });
}

export const moment = (iso) => new Date(iso).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "long" });
