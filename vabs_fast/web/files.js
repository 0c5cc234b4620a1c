// The input of the next question: its id, its files and their preview. Selecting, dropping or pasting replaces it.

const LIMITS = JSON.parse($("form").dataset.limits);
const BASE64_OVERHEAD = 4 / 3;
const MAX_CACHED_PICTURES = 6;
const FILE_ADVICE = "Choose a photo, a PDF or a video, and export any other document as a PDF.";

let selectedInput = null;
let pendingInput = null; // While a selection is being read, a promise of its input, or of null if it fails.
let retrySelection = null; // Repeats a selection that failed, perhaps on authentication or connection.
const pictureCache = new Map(); // Full-resolution pictures by input and place, oldest first.

const formatMegabytes = (bytes) => `${+(bytes / 2 ** 20).toFixed(1)} MB`;
const capacity = formatMegabytes(LIMITS.body / BASE64_OVERHEAD);

// The server keeps no files, so each request for a picture uploads them.
async function fetchPictures(getInput, parameters, signal) {
  const input = await getInput();
  if (!input) throw new Error("This answer's files were removed from the browser. Choose them and ask again.");
  return (await fetchJson("page/preview", { files: input.files, ...parameters }, signal)).pictures;
}

function createPictureFetcher(inputId, getInput) {
  return async (place, signal) => {
    const key = `${inputId} ${place}`;
    const picture = pictureCache.get(key) ?? (await fetchPictures(getInput, { place }, signal))[0];
    pictureCache.set(key, picture);
    if (pictureCache.size > MAX_CACHED_PICTURES) pictureCache.delete(pictureCache.keys().next().value);
    return picture;
  };
}

function showFiles(names, summary, thumbnails = []) {
  $("names").textContent = names;
  $("summary").textContent = summary;
  $("thumbnails").replaceChildren(...thumbnails);
  $("drop").classList.toggle("filled", thumbnails.length > 0);
  $("choose").textContent = thumbnails.length > 0 ? "Change" : "Choose files";
}

function showSelectedInput() {
  const input = selectedInput;
  if (!input) return showFiles("Drop or paste photos, a PDF or a video", `Up to ${capacity} in all`);
  const contents = { ...input.preview, fetchPicture: createPictureFetcher(input.id, () => input) };
  const thumbnails = contents.pictures.map(({ image, place, where }) => {
    const thumbnail = createElement("img", { src: image, alt: `Preview ${where || "the picture"}` });
    return renderButton(thumbnail, () => openPicture(contents, place));
  });
  showFiles(contents.filenames.join(", "), contents.summary, thumbnails);
}

function showFormError(message) {
  $("form-error").textContent = message;
  $("form-error").hidden = !message;
}

function encodeFile(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ filename: file.name, file_data: reader.result });
    reader.onerror = () => reject(new Error(`Cannot open ${file.name}. If it is a directory, choose the files in it.`));
    reader.readAsDataURL(file);
  });
}

async function readFiles(files) {
  if (files.length > LIMITS.files) throw new Error(`That is ${files.length} files. Choose up to ${LIMITS.files}.`);
  const size = files.reduce((sum, file) => sum + file.size, 0);
  if (size * BASE64_OVERHEAD > LIMITS.body) {
    const subject = files.length > 1 ? "These files are" : `${files[0].name} is`;
    const requiredLimit = Math.ceil((size * BASE64_OVERHEAD) / 2 ** 20) + 1;
    throw new Error(
      `${subject} ${formatMegabytes(size)}, and this server takes ${capacity}. ` +
        `Choose something smaller, or start vabs serve with --max-body-mb ${requiredLimit}.`,
    );
  }
  return Promise.all(files.map(encodeFile));
}

// `load` resolves to the files in the server's format. A later selection supersedes a pending one.
function selectFiles(load) {
  async function loadPreview() {
    const files = await load();
    return { id: createId(), files, preview: await fetchJson("page/preview", { files }) };
  }
  function finishSelection(input, error) {
    if (pendingInput !== pending) return input;
    [pendingInput, selectedInput] = [null, input ?? selectedInput];
    retrySelection = error ? () => selectFiles(load) : null;
    showSelectedInput();
    if (!error) return input;
    const advice = error instanceof InvalidInputError && FILE_ADVICE;
    const kept = selectedInput && `Still selected: ${selectedInput.preview.filenames.join(", ")}.`;
    showFormError([error.message, advice, kept].filter(Boolean).join(" "));
    return null;
  }
  const pending = loadPreview().then(finishSelection, (error) => finishSelection(null, error));
  pendingInput = pending;
  showFiles("Reading\u2026", "");
  showFormError("");
}

function restoreSelection(input) {
  if (selectedInput || pendingInput || retrySelection) return;
  selectedInput = input;
  showSelectedInput();
}

// Resolves to the input of a question, or else to null with the reason shown in the form.
async function resolveInput() {
  showFormError("");
  if (!pendingInput && !selectedInput) {
    if (retrySelection) retrySelection();
    else showFormError("Choose a photo, a PDF or a video first.");
  }
  return pendingInput ?? selectedInput;
}

function selectLocalFiles(list) {
  const files = [...list];
  if (files.length === 0) return;
  selectFiles(() => readFiles(files));
  $("question").focus();
}

showSelectedInput();
$("choose").onclick = () => $("file").click();
$("file").onchange = () => {
  selectLocalFiles($("file").files);
  $("file").value = ""; // Otherwise selecting the same file again fires no change event.
};
$("key")?.addEventListener("change", () => retrySelection?.());

document.ondragover = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  $("drop").classList.add("over");
};
document.ondragleave = () => $("drop").classList.remove("over");
document.ondrop = (event) => {
  $("drop").classList.remove("over");
  if (event.dataTransfer.files.length > 0) event.preventDefault();
  selectLocalFiles(event.dataTransfer.files);
};

// Text copied from a document often comes with a rendered image. A copied file's text is only its name.
document.onpaste = (event) => {
  const files = [...event.clipboardData.files];
  const text = event.clipboardData.getData("text/plain").trim();
  if (files.length === 0 || (text && !files.some(({ name }) => text.endsWith(name)))) return;
  event.preventDefault();
  selectLocalFiles(files);
};
