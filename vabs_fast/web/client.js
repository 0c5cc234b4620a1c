// The HTTP client. Every error that it throws has a message that tells the user what to do.

const UNREACHABLE = "The server cannot be reached. Check that vabs serve is running, and try again.";
const CONNECTION_LOST = "The connection broke before the answer came. Check that vabs serve is running, and try again.";

// The same request would fail again.
class InvalidInputError extends Error {}

const formatSentence = (message) => `${capitalize(message)}.`;

async function readError(response) {
  if (response.status === 401) {
    $("key")?.focus();
    return new Error("The API key is missing or wrong. Enter the key that the server was started with.");
  }
  const message = await response.json().then(
    (body) => body?.error?.message,
    () => null,
  );
  if (message) return new ([400, 413].includes(response.status) ? InvalidInputError : Error)(formatSentence(message));
  const advice = response.status === 413 ? "Raise its limit on uploads" : "Check that vabs serve is running behind it";
  return new Error(`A proxy answered with status ${response.status}. ${advice}, and try again.`);
}

async function sendRequest(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  if ($("key")?.validity.valid) headers.Authorization = `Bearer ${$("key").value.trim()}`;
  const request = { method: body ? "POST" : "GET", headers, body: body && JSON.stringify(body), signal };
  const response = await fetch(path, request).catch(() => Promise.reject(new Error(UNREACHABLE)));
  if (!response.ok) throw await readError(response);
  return response;
}

async function fetchJson(path, body, signal) {
  const response = await sendRequest(path, body, signal);
  return response.json().catch(() => Promise.reject(new Error(CONNECTION_LOST)));
}

// Passes each server-sent event to `onEvent`, and returns the `contents` of the last one.
async function fetchStream(path, body, signal, onEvent) {
  const reader = (await sendRequest(path, body, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  for (;;) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error(CONNECTION_LOST);
    const lines = value.split("\n");
    lines[0] = partialLine + lines[0];
    partialLine = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: {"))) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error?.type === "invalid_request_error") throw new InvalidInputError(formatSentence(event.error.message));
      if (event.error) throw new Error(formatSentence(event.error.message));
      if (event.contents) return event.contents;
      onEvent(event);
    }
  }
}
