// Zooms and pans the viewer's stage inside its frame, by wheel, drag, pinch and double click.
// Panning is the frame's own scrolling, so the arrow keys need no handler.

const ZOOM_STEP = 1.5;
const MAX_SCALE = 16;
const BOX_FILL = 0.85; // A fitted box takes this fraction of the frame, which leaves room for its label.

// `scale` is in CSS pixels for each pixel of the picture. `fittedBox` is refitted on resize until the user zooms or pans.
const viewport = { size: [1, 1], scale: 1, fittedBox: null, pointers: new Map() };

function computeFitScale([x0, y0, x1, y1]) {
  return Math.min($("viewer-frame").clientWidth / (x1 - x0), $("viewer-frame").clientHeight / (y1 - y0));
}

function setScale(scale) {
  const minScale = Math.min(1, computeFitScale([0, 0, ...viewport.size]));
  viewport.scale = Math.min(MAX_SCALE, Math.max(minScale, scale));
  const [width, height] = viewport.size.map((length) => `${length * viewport.scale}px`);
  Object.assign($("viewer-stage").style, { width, height });
  $("viewer-scale").textContent = formatPercent(viewport.scale);
}

function fitBox(box = [0, 0, ...viewport.size]) {
  const [frame, [x0, y0, x1, y1]] = [$("viewer-frame"), box];
  setScale(Math.max(BOX_FILL * computeFitScale(box), computeFitScale([0, 0, ...viewport.size])));
  frame.scrollTo(
    (viewport.scale * (x0 + x1) - frame.clientWidth) / 2,
    (viewport.scale * (y0 + y1) - frame.clientHeight) / 2,
  );
  viewport.fittedBox = box;
}

function resetViewport(size, box) {
  viewport.size = size;
  fitBox(box);
}

function getFrameCentre() {
  const { x, y, width, height } = $("viewer-frame").getBoundingClientRect();
  return { x: x + width / 2, y: y + height / 2 };
}

// The point of the picture that is under `origin` ends under `destination`. Both are in client coordinates.
function zoomTo(scale, origin = getFrameCentre(), destination = origin) {
  const [before, previousScale] = [$("viewer-stage").getBoundingClientRect(), viewport.scale];
  setScale(scale);
  const [after, ratio] = [$("viewer-stage").getBoundingClientRect(), viewport.scale / previousScale];
  $("viewer-frame").scrollBy(
    ...["x", "y"].map((axis) => after[axis] + ratio * (origin[axis] - before[axis]) - destination[axis]),
  );
  viewport.fittedBox = null;
}

const zoomBy = (factor, ...points) => zoomTo(factor * viewport.scale, ...points);

// Returns the midpoint of the first two pointers and their distance, which is 0 for one pointer.
function measurePointers() {
  const [first, second = first] = viewport.pointers.values();
  const distance = Math.hypot(first.x - second.x, first.y - second.y);
  return { x: (first.x + second.x) / 2, y: (first.y + second.y) / 2, distance };
}

const FRAME_LISTENERS = {
  pointerdown(event) {
    if (event.button !== 0) return;
    $("viewer-frame").setPointerCapture(event.pointerId);
    viewport.pointers.set(event.pointerId, event);
  },
  pointermove(event) {
    if (!viewport.pointers.has(event.pointerId)) return;
    const before = measurePointers();
    viewport.pointers.set(event.pointerId, event);
    const after = measurePointers();
    zoomBy(before.distance && after.distance ? after.distance / before.distance : 1, before, after);
  },
  pointerup: (event) => viewport.pointers.delete(event.pointerId),
  pointercancel: (event) => viewport.pointers.delete(event.pointerId),
  wheel(event) {
    event.preventDefault();
    // A pinch on a trackpad arrives as a wheel event with ctrlKey and a small deltaY.
    const steps = -event.deltaY / (event.ctrlKey ? 40 : 100);
    zoomBy(ZOOM_STEP ** Math.min(1, Math.max(-1, steps)), event);
  },
  click: (event) => event.isRepeat && zoomBy(ZOOM_STEP ** 2, event),
};
for (const [type, listener] of Object.entries(FRAME_LISTENERS))
  $("viewer-frame").addEventListener(type, listener, { passive: false });

new ResizeObserver(() => $("viewer").open && viewport.fittedBox && fitBox(viewport.fittedBox)).observe(
  $("viewer-frame"),
);
