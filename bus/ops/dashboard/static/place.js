// The view and its filters live in the URL's query, and nowhere else.

export const here = () => Object.fromEntries(new URLSearchParams(location.search));

export function href(query) {
  return `?${new URLSearchParams(Object.entries(query).filter(([, value]) => value))}`;
}

export const taskHref = (id) => href({ view: "task", id });

export function go(url, { replace = false } = {}) {
  history[replace ? "replaceState" : "pushState"](null, "", url);
  dispatchEvent(new Event("popstate"));
}

addEventListener("click", (event) => {
  const url = event.target.closest("a")?.getAttribute("href");
  if (url?.startsWith("?") && !(event.ctrlKey || event.metaKey || event.shiftKey || event.altKey)) {
    event.preventDefault();
    go(url);
  }
});
