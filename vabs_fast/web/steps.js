// The collapsible part of an answer: each step of the search, or each turn of the agent.

const MIN_VALID_SCORE = -1000; // A puzzle gives an invalid move a score far below this.

// The browser interpolates the map's cells when it scales the canvas to the box.
function renderHeatMap({ attention, box }, size) {
  const canvas = createElement("canvas", { width: attention[0].length, height: attention.length });
  const context = canvas.getContext("2d");
  attention.forEach((cells, row) =>
    cells.forEach((heat, column) => {
      context.fillStyle = `rgba(255, ${Math.round(2.2 * heat)}, ${140 - heat}, ${0.008 * heat})`;
      context.fillRect(column, row, 1, 1);
    }),
  );
  return createElement("div", { class: "heat", style: getInsetStyle(box, size) }, canvas);
}

// A step's location in its picture or video. A puzzle's step has none.
function renderLocation(step, contents) {
  const name = step.path[step.path.length - 1];
  if (step.span) {
    const frames =
      step.image && createElement("img", { class: "frames", src: step.image, alt: `The frames at ${name}` });
    return createElement(
      "div",
      { class: "location" },
      frames,
      renderTimeline([step.span], contents.duration),
      renderMutedText(name),
    );
  }
  if (!step.box) return null;
  const picture = [...contents.pictures, ...contents.searched_pictures].find(({ place }) => place === step.place);
  const heat = step.attention && renderHeatMap(step, picture.size);
  const caption = renderMutedText(capitalize(name), picture.where, heat && "the glow shows the model's attention");
  const annotated = renderPicture(picture, heat, renderBox(step.box, picture.size, "", "candidate"));
  return createElement("div", { class: "location" }, annotated, caption);
}

function renderScores(step) {
  const renderRow = (name, value, fraction) =>
    createElement(
      "span",
      { class: "score" },
      createElement("span", {}, name),
      createElement("b", {}, value),
      fraction !== null && renderBar(fraction),
    );
  const renderOptionalRow = (name, fraction, evidence) =>
    evidence === null ? null : renderRow(name, fraction.toFixed(2), fraction);
  return [
    renderOptionalRow("Prior", step.prior, step.prior_evidence),
    renderOptionalRow("Observation", step.observation, step.observer_evidence),
    renderRow("Score", step.score < MIN_VALID_SCORE ? "ruled out" : step.score.toFixed(2), null),
  ];
}

function describeScore(step) {
  if (step.prior_evidence === null && step.observer_evidence === null) return "The task's own rules decided this.";
  const [prior, observer] = [step.prior_weight, step.observer_weight].map(formatPercent);
  const observerNote = step.observer_evidence === null ? " The observer was not asked." : "";
  return `The score is ${prior} prior and ${observer} observation, plus any heuristic.${observerNote}`;
}

function renderStepCard(step, contents, highlightStep) {
  const name = capitalize(step.path[step.path.length - 1]);
  const status = step.is_chosen ? "best" : step.rank === null ? "" : "kept";
  const thumbnail = step.image && createElement("img", { src: step.image, alt: "" });
  function openStep() {
    const scores = createElement("div", {}, ...renderScores(step), renderMutedText(describeScore(step)));
    const notes = [renderLocation(step, contents), scores];
    if (thumbnail) openCrop(contents, { label: name, thumbnail, notes, place: step.place, box: step.box });
    else if (step.box) openPicture(contents, step.place);
  }
  const attributes = {
    type: "button",
    class: `step ${status}`,
    onfocus: () => highlightStep(step),
    onmousemove: () => highlightStep(step), // mouseover would also fire when the page scrolls.
    onclick: openStep,
  };
  const title = createElement(
    "span",
    { class: "title" },
    createElement("b", {}, name),
    status && createElement("span", { class: "badge" }, status),
  );
  return createElement("button", attributes, thumbnail, title, ...renderScores(step));
}

function renderSearch({ target, levels }, contents) {
  const [width, height] = contents.pictures[0].size;
  const panel = createElement("div", { class: "panel", style: `--ratio: ${width / height}` });
  let highlighted;
  function highlightStep(step) {
    if (step !== highlighted && (step.box || step.span)) panel.replaceChildren(renderLocation(step, contents));
    highlighted = step;
  }
  const steps = levels.flat();
  highlightStep(steps.find((step) => step.is_chosen) ?? steps[0]);
  const groups = levels.map((level) => {
    const cards = level.map((step) => renderStepCard(step, contents, highlightStep));
    const title = createElement("h4", {}, level[0].depth ? `Step ${level[0].depth}` : "First look");
    return createElement("div", { class: "level" }, title, createElement("div", { class: "steps" }, ...cards));
  });
  const body = createElement("div", { class: "search" }, panel, createElement("div", { class: "levels" }, ...groups));
  return createElement(
    "section",
    {},
    createElement("h3", {}, contents.solution ? "The moves" : `Looking for: ${target}`),
    body,
  );
}

function renderSearches(contents) {
  const count = contents.searches.flatMap(({ levels }) => levels.flat()).length;
  const renderTerm = (name, meaning) =>
    createElement("div", {}, createElement("dt", {}, name), createElement("dd", {}, meaning));
  const glossary = createElement(
    "dl",
    { class: "glossary" },
    renderTerm("Prior", "How promising the model thought a candidate was, before looking at it closely."),
    renderTerm("Observation", "How the model rated the candidate once it had looked."),
    renderTerm("Score", "The two together. The search goes on from the highest, and marks the path to the best."),
  );
  const summary = createElement("summary", {}, `How it searched: ${count} ${count === 1 ? "candidate" : "candidates"}`);
  return createElement(
    "details",
    {},
    summary,
    glossary,
    ...contents.searches.map((each) => renderSearch(each, contents)),
  );
}

// A turn has only thumbnails. The region with the same number, such as "image 3", has the full resolution.
function findTurnCrop(caption, image, { regions }) {
  const region = regions.find(({ label }) => label === caption.toLowerCase().match(/^image \d+/)?.[0]);
  return { image, ...region, label: caption };
}

function renderTurn({ text, thought, call, answer, error, captions, images }, index, contents) {
  const renderRow = (name, content) => [
    createElement("dt", {}, name),
    createElement("dd", { class: name.toLowerCase() }, content),
  ];
  const figures = captions.map((caption, n) =>
    createElement(
      "figure",
      {},
      renderZoomButton(findTurnCrop(caption, images[n], contents), contents),
      createElement("figcaption", { class: "muted" }, caption),
    ),
  );
  const rows = [
    thought && renderRow("Thought", thought),
    call === null ? renderRow("Reply", answer) : renderRow("Call", createElement("code", {}, call)),
    error && renderRow("Error", error),
    figures.length > 0 && renderRow("Saw", createElement("div", { class: "steps" }, ...figures)),
  ];
  const raw = createElement(
    "details",
    { class: "muted" },
    createElement("summary", {}, "As written"),
    createElement("code", {}, text),
  );
  return createElement(
    "section",
    { class: "turn" },
    createElement("h3", {}, `Turn ${index + 1}`),
    createElement("dl", {}, ...rows.flat()),
    raw,
  );
}

function renderTurns(contents) {
  const { turns } = contents;
  const title = `What the agent did: ${turns.length} ${turns.length === 1 ? "turn" : "turns"}`;
  const sections = turns.map((turn, index) => renderTurn(turn, index, contents));
  return createElement("details", {}, createElement("summary", {}, title), ...sections);
}
