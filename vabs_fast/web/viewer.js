// The dialog that pages through the input at full resolution. A crop opens as its picture, zoomed to its box.

const MAX_VIDEO_PLACES = 3600;

// `crop` is what was opened, or null. `picture` is null while a page loads.
const viewer = { contents: null, crop: null, places: [], place: null, picture: null, request: null, loaded: null };

// The pictures that `contents` embeds, with the largest version of each place first.
const listPictures = ({ source_pictures = [], pictures, searched_pictures = [] }) =>
  [...source_pictures, ...pictures, ...searched_pictures].sort((a, b) => b.scale - a.scale);
const findPicture = (contents, place) => listPictures(contents).find((picture) => picture.place === place);
const getActiveCrop = () => (viewer.crop?.place === viewer.place ? viewer.crop : null);
const getCropScale = ({ thumbnail, box }) => thumbnail.naturalWidth / (box[2] - box[0]);

// The live page can fetch every page, or a frame of every second. A trace has only its embedded pictures.
function listPlaces(contents) {
  const { duration, picture_count, fetchPicture } = contents;
  const step = duration ? Math.ceil(duration / MAX_VIDEO_PLACES) : 1;
  const length = fetchPicture ? (picture_count ?? Math.ceil(duration / step)) : 0;
  const fetchable = Array.from({ length }, (_, index) => index * step);
  return [...new Set([...listPictures(contents).map(({ place }) => place), ...fetchable])].sort((a, b) => a - b);
}

function formatPlace({ duration, picture_count, picture_noun }, place) {
  return duration ? formatSeconds(place) : `${capitalize(picture_noun)} ${place + 1} of ${picture_count}`;
}

function openPicture(contents, place, crop = null) {
  const places = place === null ? [] : listPlaces(contents);
  Object.assign(viewer, { contents, crop, places });
  const markedPlaces = new Set(contents.regions.map((region) => region.place));
  const labels = places.map((each) => joinTexts(formatPlace(contents, each), markedPlaces.has(each) && "evidence"));
  $("viewer-place").replaceChildren(...labels.map((label) => new Option(label)));
  $("viewer-pager").hidden = places.length < 2;
  $("viewer").showModal();
  showPlace(place);
}

// `crop` has a `label`, a loaded `thumbnail` element and optionally `notes`. Without a `box` and its `place`, it is
// not a region of the input, and the thumbnail is shown alone.
function openCrop(contents, crop) {
  const { naturalWidth, naturalHeight } = crop.thumbnail;
  const located = crop.box ? crop : { ...crop, place: null, box: [0, 0, naturalWidth, naturalHeight] };
  openPicture(contents, located.place, located);
}

function showPlace(place) {
  const { contents, places } = viewer;
  viewer.request?.abort();
  viewer.place = place;
  const [crop, index] = [getActiveCrop(), places.indexOf(place)];
  const location = places.length > 1 && formatPlace(contents, place);
  $("viewer-title").textContent = joinTexts(crop?.label, location, contents.filenames.join(", ")) || "The picture";
  $("viewer-notes").replaceChildren(...(crop?.notes ?? []).filter(Boolean));
  $("viewer-save").textContent = crop && place !== null ? "Save crop" : "Save";
  $("viewer-actual").hidden = place === null;
  $("viewer-place").selectedIndex = index;
  // A disabled button would lose the focus.
  $("viewer-previous").ariaDisabled = index <= 0;
  $("viewer-next").ariaDisabled = index === places.length - 1;
  const embedded =
    place === null ? { image: crop.thumbnail.src, size: crop.box.slice(2), scale: 1 } : findPicture(contents, place);
  viewer.picture = viewer.loaded = null;
  showPicture(embedded ?? null);
  if (contents.fetchPicture && embedded?.scale !== 1) viewer.loaded = loadPicture(place);
}

async function loadPicture(place) {
  const { signal } = (viewer.request = new AbortController());
  $("viewer-status").textContent = viewer.picture ? "Loading the full resolution\u2026" : "Loading\u2026";
  try {
    const picture = await viewer.contents.fetchPicture(place, signal);
    await createElement("img", { src: picture.image }).decode();
    if (!signal.aborted) showPicture(picture);
  } catch (error) {
    if (!signal.aborted) $("viewer-status").textContent = error.message;
  }
}

// A larger version of the picture that is shown keeps the zoom and the scroll position.
function showPicture(picture) {
  const [crop, isNew] = [getActiveCrop(), viewer.picture === null];
  viewer.picture = picture;
  $("viewer-stage").hidden = picture === null;
  if (picture === null) return;
  const { image, size, scale } = picture;
  const regions = viewer.contents.regions.filter(({ place }) => place === viewer.place);
  const isCandidate = crop && crop.place !== null && !regions.some(({ box }) => `${box}` === `${crop.box}`);
  const isCropSharper = crop && getCropScale(crop) > scale;
  const layers = [
    createElement("img", { src: image, alt: $("viewer-title").textContent }),
    isCropSharper &&
      createElement(
        "div",
        { class: "overlay", style: getInsetStyle(crop.box, size) },
        createElement("img", { src: crop.thumbnail.src, alt: "" }),
      ),
    ...regions.map(({ box, label }) => renderBox(box, size, label)),
    isCandidate && renderBox(crop.box, size, "", "candidate"),
  ];
  $("viewer-stage").replaceChildren(...layers.filter(Boolean));
  const shownScale = isCropSharper ? getCropScale(crop) : scale;
  $("viewer-status").textContent =
    shownScale < 1 ? `This copy has ${formatPercent(shownScale)} of the original resolution.` : "";
  if (isNew) resetViewport(size, crop?.box);
}

function turnPage(offset) {
  const place = viewer.places[viewer.places.indexOf(viewer.place) + offset];
  if (place !== undefined) showPlace(place);
}

function decodeDataUrl(url) {
  const bytes = Uint8Array.from(atob(url.slice(url.indexOf(",") + 1)), (character) => character.charCodeAt(0));
  return new Blob([bytes], { type: "image/jpeg" });
}

// Returns the JPEG of `crop`, from the sharper of its thumbnail and `picture`.
async function encodeCrop(crop, picture) {
  if (getCropScale(crop) >= picture.scale) return decodeDataUrl(crop.thumbnail.src);
  if (`${crop.box}` === `${[0, 0, ...picture.size]}`) return decodeDataUrl(picture.image);
  const image = createElement("img", { src: picture.image });
  await image.decode();
  const [x0, y0, x1, y1] = crop.box.map((edge) => Math.round(edge * picture.scale));
  const canvas = createElement("canvas", { width: Math.max(1, x1 - x0), height: Math.max(1, y1 - y0) });
  canvas.getContext("2d").drawImage(image, -x0, -y0);
  return new Promise((resolve) => canvas.toBlob(resolve, "image/jpeg", 0.95));
}

async function savePicture() {
  const { contents, loaded } = viewer;
  const crop = getActiveCrop();
  if (!crop || getCropScale(crop) < 1) await loaded;
  const { picture } = viewer;
  if (picture === null || viewer.loaded !== loaded) return; // It failed to load, or another page was opened.
  const blob = crop ? await encodeCrop(crop, picture) : decodeDataUrl(picture.image);
  downloadBlob(blob, contents.filenames, joinTexts(picture.where, crop?.label) || "picture", "jpg");
}

const VIEWER_KEYS = {
  "+": () => zoomBy(ZOOM_STEP),
  "=": () => zoomBy(ZOOM_STEP),
  "-": () => zoomBy(1 / ZOOM_STEP),
  0: () => fitBox(),
  1: () => zoomTo(1),
  PageUp: () => turnPage(-1),
  PageDown: () => turnPage(1),
};

$("viewer").addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target === $("viewer-place")) return;
  // The horizontal arrows scroll a picture that is wider than the frame, and otherwise turn the page.
  const canScroll = $("viewer-frame").scrollWidth > $("viewer-frame").clientWidth;
  const arrows = canScroll ? {} : { ArrowLeft: VIEWER_KEYS.PageUp, ArrowRight: VIEWER_KEYS.PageDown };
  const action = VIEWER_KEYS[event.key] ?? arrows[event.key];
  if (!action) return;
  event.preventDefault();
  action();
});

for (const [id, action] of Object.entries({
  "viewer-close": () => $("viewer").close(),
  "viewer-save": savePicture,
  "viewer-previous": VIEWER_KEYS.PageUp,
  "viewer-next": VIEWER_KEYS.PageDown,
  "viewer-out": VIEWER_KEYS["-"],
  "viewer-in": VIEWER_KEYS["+"],
  "viewer-fit": VIEWER_KEYS[0],
  "viewer-actual": VIEWER_KEYS[1],
}))
  $(id).addEventListener("click", action);
$("viewer-place").addEventListener("change", (event) => showPlace(viewer.places[event.target.selectedIndex]));
$("viewer").addEventListener("click", (event) => event.target === $("viewer") && $("viewer").close());
