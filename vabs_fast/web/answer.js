// Renders an answer for both pages: its text, its evidence, and then its search, collapsed.

const LOW_CONFIDENCE = 0.5; // Below this confidence, an answer is more likely wrong than right.
const HIGH_CONFIDENCE = 0.8;
const MAX_HEADLINE_LENGTH = 80; // A longer answer is styled as a paragraph.

const STOP_REASONS = {
  confident: "stopped once it was confident",
  exhausted: "stopped with no step worth taking",
  latency_budget: "stopped at the time limit",
};

function renderQuestion(question, filenames) {
  return createElement(
    "div",
    { class: "question-line" },
    createElement("h2", {}, question),
    filenames.length > 0 && renderMutedText(filenames.join(", ")),
  );
}

// Only a number that was fitted to labelled answers is a probability of being right. Any other is called a score.
function formatConfidence(value, { is_confidence_fitted }) {
  return is_confidence_fitted ? `${formatPercent(value)} confident` : `Score ${value.toFixed(2)}`;
}

function renderConfidence(value, contents) {
  if (value === null) return null;
  const isHigh = contents.is_confidence_fitted && value >= HIGH_CONFIDENCE;
  const kind = value < LOW_CONFIDENCE ? "low" : isHigh ? "high" : "medium";
  const title = contents.is_confidence_fitted
    ? "The estimated probability that this is right"
    : "From 0 to 1. Higher is better, but it is not the probability that this is right";
  return createElement("span", { class: `confidence ${kind}`, title }, formatConfidence(value, contents));
}

function renderAnswerLine(headline, ...badges) {
  const text = createElement("p", { class: headline.length > MAX_HEADLINE_LENGTH ? "answer long" : "answer" }, headline);
  return createElement("div", { class: "answer-line" }, text, ...badges);
}

// The line that states the outcome. An answer about a target that was not found is a guess, so it is never this line.
function formatHeadline({ question, answer, missing = [], fields = {} }) {
  const values = Object.values(fields);
  const reviewCount = values.filter(({ needs_review }) => needs_review).length;
  const fieldCount = `${values.length} ${values.length === 1 ? "field" : "fields"}`;
  if (reviewCount > 0) return `${reviewCount} of ${fieldCount} ${reviewCount === 1 ? "needs" : "need"} review`;
  if (values.length > 0) return fieldCount;
  // The search mode's target is the question itself if the question names no object.
  if (missing.length > 0) return missing.includes(question) ? "Not found" : `Not found: ${missing.join(", ")}`;
  return answer || "(No words)";
}

function renderOutcome(contents) {
  const { answer, confidence = null, missing = [], fields = {} } = contents;
  const headline = formatHeadline(contents);
  if (Object.keys(fields).length > 0) return [renderAnswerLine(headline), renderFields(contents)];
  if (missing.length > 0)
    return [
      renderAnswerLine(headline),
      renderNote("It is not there, or the search missed it. Enlarge the picture to check."),
      answer && createElement("p", { class: "muted guess" }, `The model's answer without it: ${answer}`),
    ];
  return [
    renderAnswerLine(headline, renderConfidence(confidence, contents)),
    confidence !== null &&
      confidence < LOW_CONFIDENCE &&
      renderNote("The model is unsure. Check the picture before you rely on this."),
    renderOptions(contents),
  ];
}

function renderLimitWarnings({ truncated, stop_reason }) {
  return [
    stop_reason === "latency_budget" && renderNote("The search reached its time limit. This is its best answer so far."),
    truncated &&
      renderNote("The answer was cut short. Start vabs with --set max_new_tokens=512 to allow a longer one."),
  ];
}

function renderOptions({ options = [], probabilities, choice }) {
  const rows = options.map((option, index) => {
    const name = createElement("span", {}, `${String.fromCharCode(65 + index)}. ${option}`);
    const probabilityParts = probabilities
      ? [createElement("b", {}, formatPercent(probabilities[index])), renderBar(probabilities[index])]
      : [];
    return createElement("li", { class: index === choice ? "score chosen" : "score" }, name, ...probabilityParts);
  });
  return rows.length > 0 && createElement("ul", { class: "options", "aria-label": "The options" }, ...rows);
}

// The extracted fields of a schema. They replace the answer, which is their JSON.
function renderFields(contents) {
  const rows = Object.entries(contents.fields).flatMap(([name, field]) => {
    const { value, confidence, text, needs_review, review_reason } = field;
    const formatted = typeof value === "string" ? value : JSON.stringify(value);
    const parts = [
      value === null ? createElement("span", { class: "muted" }, "No value") : createElement("b", {}, formatted),
      text && text !== formatted && createElement("span", { class: "muted printed" }, `printed as \u201c${text}\u201d`),
      value !== null && renderConfidence(confidence, contents),
      needs_review && renderNote(`Needs review${review_reason ? `: ${review_reason}` : ""}`),
    ];
    return [createElement("dt", {}, name), createElement("dd", {}, ...parts)];
  });
  return createElement("dl", { class: "fields" }, ...rows);
}

function renderRegion(region, contents) {
  const { label, box, confidence, span } = region;
  const interval = span && `${formatSeconds(span[0])} to ${formatSeconds(span[1])}`;
  const details = renderMutedText(
    interval,
    confidence === null ? formatSize(box) : formatConfidence(confidence, contents),
  );
  return createElement(
    "figure",
    {},
    renderZoomButton(region, contents),
    createElement("figcaption", {}, createElement("b", {}, label), details),
  );
}

// One picture with its boxes, beside their crops. Column widths follow the aspect ratios, so heights are equal.
function renderEvidenceRow(picture, contents) {
  const { regions, duration, picture_noun } = contents;
  const visible = regions.filter(({ place }) => place === picture.place);
  const boxes = visible.map(({ box, label }) => renderBox(box, picture.size, label));
  const spans = visible.map(({ span }) => span).filter(Boolean);
  const timeline = duration && renderTimeline(spans.length > 0 ? spans : [[picture.place, picture.place]], duration);
  const isNumbered = picture.where === `${picture_noun} ${picture.place + 1}`;
  const location = isNumbered ? formatPlace(contents, picture.place) : capitalize(picture.where);
  const caption = createElement(
    "figcaption",
    {},
    timeline,
    renderMutedText(location, formatSize([0, 0, ...picture.size])),
  );
  const annotated = renderPicture(picture, ...boxes, renderEnlargeButton(picture, contents));
  const overview = createElement("figure", {}, annotated, caption);
  if (visible.length === 0) return overview;
  const areTextLines = visible.every(({ box: [x0, y0, x1, y1] }) => x1 - x0 > 2 * (y1 - y0));
  const layout = visible.length === 1 ? "single" : areTextLines ? "several lines" : "several";
  const figures = visible.map((region) => renderRegion(region, contents));
  const crops = createElement("div", { class: `crops ${layout}` }, ...figures);
  const getAspectRatio = ([x0, y0, x1, y1]) => Math.min(2.2, Math.max(0.6, (x1 - x0) / (y1 - y0)));
  const [left, right] = [
    getAspectRatio([0, 0, ...picture.size]),
    visible.length > 1 ? 1.4 : getAspectRatio(visible[0].box),
  ];
  const style = `--columns: minmax(0, ${10 * left}fr) minmax(0, ${10 * right}fr); --row-ratio: ${left + right}`;
  return createElement("div", { class: "evidence", style }, overview, crops);
}

function renderSolution(contents) {
  const [{ image, size, place }] = contents.pictures;
  const figures = [
    { label: "The solution", image: contents.solution },
    { label: "The puzzle", image, place, box: [0, 0, ...size] },
  ].map((crop) =>
    createElement(
      "figure",
      {},
      renderZoomButton(crop, contents),
      createElement("figcaption", {}, renderMutedText(crop.label)),
    ),
  );
  return createElement("div", { class: "solution" }, ...figures);
}

function renderEvidence(contents) {
  if (contents.solution) return renderSolution(contents);
  const rows = contents.pictures.map((picture) => renderEvidenceRow(picture, contents));
  return createElement("div", { class: contents.regions.length > 0 ? "rows" : "rows unmarked" }, ...rows);
}

// `buttons` go in the footer.
function renderAnswer(contents, buttons = []) {
  const { question, filenames, mode, effort, stop_reason, model, stats } = contents;
  const viewCount = stats.views !== undefined && `${stats.views} new ${stats.views === 1 ? "view" : "views"}`;
  const summary = renderMutedText(
    formatSeconds(stats.seconds),
    mode && `${mode} mode`,
    effort && `${effort} effort`,
    STOP_REASONS[stop_reason],
    viewCount,
    model,
  );
  const parts = [
    renderQuestion(question, filenames),
    ...renderOutcome(contents),
    ...renderLimitWarnings(contents),
    renderEvidence(contents),
    contents.searches?.length > 0 && renderSearches(contents),
    contents.turns?.length > 0 && renderTurns(contents),
    createElement("footer", {}, summary, ...buttons),
  ];
  return parts.filter(Boolean);
}
