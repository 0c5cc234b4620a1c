// DOM helpers. Text only ever enters the page as text nodes.

const DOUBLE_TAP_MILLISECONDS = 400;
const DOUBLE_TAP_PIXELS = 24;
const MAX_FILENAME_PART_LENGTH = 40;

const $ = (id) => document.getElementById(id);
const formatPercent = (fraction) => (fraction > 0 && fraction < 0.005 ? "<1%" : `${Math.round(100 * fraction)}%`);
const formatSeconds = (time) => `${time.toFixed(1)} s`;
const capitalize = (text) => text.charAt(0).toUpperCase() + text.slice(1);
const formatSize = ([x0, y0, x1, y1]) => `${x1 - x0} \u00d7 ${y1 - y0} pixels`;
const joinTexts = (...texts) => texts.filter(Boolean).join(" \u00b7 ");

// An attribute whose value is a function is an event listener. A child that is null, false or empty is omitted.
function createElement(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice("on".length), value);
    else element.setAttribute(name, value);
  }
  element.append(...children.filter(Boolean));
  return element;
}

const renderMutedText = (...texts) => createElement("p", { class: "muted" }, joinTexts(...texts));
const renderNote = (text, kind = "warning") => createElement("p", { class: `note ${kind}` }, text);
const renderBar = (fraction) => createElement("span", { class: "bar", style: `--fraction: ${100 * fraction}%` });
const renderButton = (text, onclick, attributes = {}) =>
  createElement("button", { type: "button", onclick, ...attributes }, text);

// The filename is the first input file's stem and then `description`, such as street-van.jpg.
function downloadBlob(blob, filenames, description, extension) {
  const stem = (filenames[0] ?? "").replace(/\.[^.]*$/, "");
  const listWords = (text) => text.slice(0, MAX_FILENAME_PART_LENGTH).match(/[\p{L}\p{M}\p{N}_]+/gu) ?? [];
  const name = [stem, description.toLowerCase()].flatMap(listWords).join("-") || "vabs";
  const url = URL.createObjectURL(blob);
  createElement("a", { href: url, download: `${name}.${extension}` }).click();
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}

// A double click is one action: its second click would repeat the action, or hit the control that replaced the first.
// An element with `data-repeatable` receives both clicks, and `isRepeat` tells them apart.
let previousClick = null;
document.addEventListener(
  "click",
  (event) => {
    if (event.detail === 0) return; // It came from the keyboard or a script.
    const previous = previousClick;
    previousClick = event;
    // Safari reports detail=1 for both taps of a double tap.
    const isDoubleTap =
      previous !== null &&
      matchMedia("(pointer: coarse)").matches &&
      event.timeStamp - previous.timeStamp < DOUBLE_TAP_MILLISECONDS &&
      Math.hypot(event.clientX - previous.clientX, event.clientY - previous.clientY) < DOUBLE_TAP_PIXELS;
    event.isRepeat = event.detail > 1 || isDoubleTap;
    if (!event.isRepeat || event.target.closest("[data-repeatable]")?.contains(previous?.target ?? null)) return;
    event.preventDefault();
    event.stopPropagation();
  },
  { capture: true },
);

// The same applies to an Enter key that is held down.
document.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && event.repeat && !event.target.closest("[data-repeatable]")) event.preventDefault();
});
