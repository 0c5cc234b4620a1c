// The live page: each question gets a card, which shows its progress and then its answer.

const TASKS = {
  ask: {
    label: "Question",
    button: "Ask",
    example: "What colour is the van?",
    hint: "You may add options: (A) red (B) white",
    blankMessage: "Type a question first.",
    formatHeading: (text) => text,
  },
  find: {
    label: "Thing to find",
    button: "Find",
    example: "stop sign",
    hint: "Name one kind of thing. Each one that is found gets a box.",
    blankMessage: "Type the name of a thing to find first.",
    formatHeading: (text) => `Find all: ${text}`,
  },
};

const runningRequests = new Set(); // As JSON, so that a repeated submission does not start a second search.

function showTask() {
  const name = $("form").elements.task.value;
  $("question").setAttribute("aria-label", TASKS[name].label);
  $("question").placeholder = TASKS[name].example;
  $("ask").textContent = TASKS[name].button;
  const modeHint = name === "ask" ? `${$("mode").selectedOptions[0].title} ` : "";
  $("hint").textContent = modeHint + TASKS[name].hint;
  $("settings").hidden = name !== "ask";
  $("effort-row").hidden = $("latency-budget-row").hidden = $("mode").value !== "auto";
}

// The elements of a pending card, and the handler that updates them on each event.
function createProgressView(picture, onStop) {
  const status = createElement("span", { role: "status" }, "Waiting for the model");
  const count = createElement("span", { class: "muted" });
  const clock = createElement("span", { class: "clock muted" }, "0 s");
  const button = renderButton("Stop", onStop);
  const draft = createElement("p", { class: "answer draft" });
  const candidates = createElement("div", {});
  const startTime = performance.now();
  const timer = setInterval(() => (clock.textContent = `${Math.round((performance.now() - startTime) / 1000)} s`), 250);
  const line = createElement(
    "div",
    { class: "progress" },
    createElement("span", { class: "spinner" }),
    status,
    count,
    clock,
    button,
  );
  return {
    parts: [line, draft, renderPicture(picture, candidates)],
    onEvent(event) {
      if (event.stage && event.stage !== status.textContent) status.textContent = event.stage;
      if (event.stage) count.textContent = event.done ? `${event.done} done \u00b7` : "";
      if (event.text) draft.textContent = event.text;
      if (event.boxes)
        candidates.replaceChildren(...event.boxes.map((box) => renderBox(box, picture.size, "", "candidate")));
    },
    stopTimer: () => clearInterval(timer),
  };
}

async function finishCard(card, contents, input) {
  const answer = { id: createId(), inputId: input.id, contents };
  const isStored = await storeAnswer(answer, input).then(
    () => true,
    () => false,
  );
  showAnswer(card, answer, () => input);
  if (!isStored)
    showCardWarning(card, "The browser's storage is full or blocked, so a reload loses this answer. Save it as a trace.");
  $("announcement").textContent = formatHeadline(contents);
}

const getRequestKey = (request, input) => JSON.stringify([request, input.id]);

async function runRequest(card, request, input) {
  const { task, ...parameters } = request;
  const heading = renderQuestion(TASKS[task].formatHeading(request.text), input.preview.filenames);
  const controller = new AbortController();
  const progress = createProgressView(input.preview.pictures[0], () => controller.abort());
  card.addEventListener("remove", () => controller.abort(), { signal: controller.signal });
  fillCard(card, [heading, ...progress.parts]);
  runningRequests.add(getRequestKey(request, input));
  try {
    const body = { files: input.files, ...parameters };
    const contents = await fetchStream(`page/${task}`, body, controller.signal, progress.onEvent);
    await finishCard(card, contents, input);
  } catch (error) {
    const outcome = controller.signal.aborted ? renderNote("Stopped.", "plain") : renderNote(error.message, "error");
    const canRetry = !(error instanceof InvalidInputError);
    const retry = canRetry && renderButton("Try again", () => runRequest(card, request, input));
    const remove = renderButton("Remove", () => removeCard(card));
    fillCard(card, [heading, createElement("div", { class: "progress" }, outcome, remove, retry)]);
    $("announcement").textContent = outcome.textContent;
  } finally {
    runningRequests.delete(getRequestKey(request, input));
    progress.stopTimer();
  }
}

function readRequest() {
  const request = { task: $("form").elements.task.value, text: $("question").value.trim() };
  if (request.task !== "ask") return request;
  const mode = $("mode").value;
  if (mode !== "auto") return { ...request, mode };
  const [effort, latencyBudget] = [$("effort").value, $("latency-budget").value];
  return { ...request, mode, effort: effort || null, latency_budget: latencyBudget ? Number(latencyBudget) : null };
}

$("form").onsubmit = async (event) => {
  event.preventDefault();
  const request = readRequest();
  // Control and format characters, such as a zero-width space, are as blank as spaces.
  if (!/[^\s\p{Cc}\p{Cf}]/u.test(request.text)) {
    showFormError(TASKS[request.task].blankMessage);
    return $("question").focus();
  }
  const input = await resolveInput();
  if (!input || runningRequests.has(getRequestKey(request, input))) return;
  const card = createCard();
  $("answers").prepend(card);
  updateCardList();
  const completion = runRequest(card, request, input);
  card.scrollIntoView({ block: "nearest" });
  const position = scrollY;
  await completion;
  // The card has grown. Scroll to it again, unless the user has scrolled or edited the question.
  if (scrollY === position && $("question").value.trim() === request.text) card.scrollIntoView({ block: "nearest" });
};

$("example").onclick = () => {
  selectFiles(async () => {
    const { files, text } = await fetchJson("page/example");
    $("form").elements.task.value = "ask";
    showTask();
    $("question").value = text;
    $("ask").focus();
    return files;
  });
};
$("tasks").onchange = $("mode").onchange = showTask;
addEventListener("pageshow", showTask); // A browser may restore the form's values after this script has run.
showTask();
