// Requests to the server. A failure has a message for people, and a `status` unless nothing answered.

const PATIENCE = { GET: 30_000, POST: 120_000 };

export const get = (name, query) => request("GET", `api/${name}?${new URLSearchParams(query)}`);
export const post = (path, order) => request("POST", `api/${path}`, JSON.stringify(order));

async function request(method, url, body) {
  let response, answer;
  try {
    const headers = { "content-type": "application/json" };
    response = await fetch(url, { method, body, headers, signal: AbortSignal.timeout(PATIENCE[method]) });
    answer = await response.json();
  } catch {
    const doubt = method === "POST" ? " The action may have been done all the same." : "";
    if (response?.status === 500) throw failure(`The server failed; its log says why.${doubt}`, 500);
    throw failure(`The dashboard's server is not answering.${doubt}`);
  }
  if (response.status === 401) location.reload(); // To the sign-in form, which leads back here.
  if (!response.ok) throw failure(answer.error?.message ?? response.statusText, response.status);
  return answer;
}

const failure = (message, status) => Object.assign(new Error(message), { status });
