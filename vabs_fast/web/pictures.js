// Pictures with boxes on them, and the buttons that open them in the viewer.

// The style that positions an element over a box of a picture, at any display size.
function getInsetStyle([x0, y0, x1, y1], [width, height]) {
  const fractions = [y0 / height, 1 - x1 / width, 1 - y1 / height, x0 / width];
  return `inset: ${fractions.map((fraction) => `${100 * fraction}%`).join(" ")}`;
}

function renderBox(box, size, label = "", kind = "found") {
  // The label goes above the box, or else below it, or else inside: the first that fits in the picture.
  const [[x0, y0, x1, y1], [width, height]] = [box, size];
  const tag = label && createElement("span", { class: "label" }, label);
  if (tag && x0 + x1 > width) tag.classList.add("right");
  if (tag && y0 < 0.12 * height) tag.classList.add(y1 < 0.88 * height ? "below" : "inside");
  return createElement("div", { class: `box ${kind}`, style: getInsetStyle(box, size) }, tag);
}

// A picture from the server, in a container that positions its overlays.
function renderPicture({ image, size, where }, ...overlays) {
  const picture = createElement("img", { src: image, alt: where ? capitalize(where) : "The whole picture" });
  return createElement("div", { class: "picture", style: `--ratio: ${size[0] / size[1]}` }, picture, ...overlays);
}

function renderTimeline(spans, duration) {
  const marks = spans.map((span) => {
    const [left, right] = span.map((time) => 100 * Math.min(1, Math.max(0, time / duration)));
    return createElement("div", { style: `inset: 0 ${100 - right}% 0 ${left}%` });
  });
  const track = createElement("div", { class: "track" }, ...marks);
  return createElement("div", { class: "timeline muted" }, "0 s", track, formatSeconds(duration));
}

// An overlay of a picture that opens all of it.
function renderEnlargeButton({ place, where }, contents) {
  const attributes = { class: "enlarge", "aria-label": `Enlarge ${where || "the picture"}` };
  return renderButton("", () => openPicture(contents, place), attributes);
}

// `crop` is as in `openCrop`, but has the data URL `image` instead of an element.
function renderZoomButton({ image, ...crop }, contents) {
  const thumbnail = createElement("img", { src: image, alt: `Enlarge: ${crop.label}` });
  return renderButton(thumbnail, () => openCrop(contents, { ...crop, thumbnail }), { class: "zoom-button" });
}
