// The live page's list of cards: those of this visit, and the stored answers of earlier ones.

const RESTORED_BATCH_SIZE = 10;
const TRACE_TEMPLATE = JSON.parse($("trace-template").textContent);

let earlierAnswerIds = []; // The stored answers that have no card yet, oldest first.

const createCard = () => createElement("article", { class: "card", tabindex: -1 });

function updateCardList() {
  const isEmpty = $("answers").childElementCount === 0 && earlierAnswerIds.length === 0;
  $("welcome").hidden = !isEmpty;
  $("history").hidden = isEmpty;
  $("earlier").hidden = earlierAnswerIds.length === 0;
}

// Focus that was inside the card moves to the card, so that keyboard navigation continues from there.
function fillCard(card, parts) {
  const hadFocus = card.contains(document.activeElement);
  card.replaceChildren(...parts.filter(Boolean));
  if (hadFocus) card.focus({ preventScroll: true });
}

function removeCard(card) {
  (card.nextElementSibling ?? card.previousElementSibling ?? $("question")).focus({ preventScroll: true });
  card.dispatchEvent(new Event("remove"));
  card.remove();
  updateCardList();
}

function showCardWarning(card, message) {
  card.querySelector(":scope > [role=alert]")?.remove();
  if (message) card.append(createElement("p", { class: "note warning", role: "alert" }, message));
}

// Without a server, the trace has only the pictures that the card embeds.
async function saveTrace(card, contents, getInput) {
  const places = [...contents.pictures, ...(contents.searched_pictures ?? [])].map(({ place }) => place);
  showCardWarning(card, "");
  const sourcePictures = await fetchPictures(getInput, { trace_places: places }).catch((error) => {
    showCardWarning(card, `The trace was saved without its full-resolution pictures. ${error.message}`);
    return [];
  });
  const page = new DOMParser().parseFromString(TRACE_TEMPLATE, "text/html");
  const json = JSON.stringify({ ...contents, source_pictures: sourcePictures });
  page.getElementById("contents").textContent = json.replaceAll("<", "\\u003c");
  const blob = new Blob(["<!doctype html>\n", page.documentElement.outerHTML], { type: "text/html" });
  downloadBlob(blob, contents.filenames, contents.question, "html");
}

// `getInput` resolves to the answer's input, so that a restored card reads its files only on demand.
function showAnswer(card, answer, getInput) {
  const { contents, inputId } = answer;
  const save = renderButton("Save as a trace", async () => {
    if (save.ariaDisabled) return;
    save.ariaDisabled = true;
    await saveTrace(card, contents, getInput).finally(() => (save.ariaDisabled = null));
  });
  const remove = renderButton("Remove", async () => {
    await deleteAnswer(answer).catch(console.error); // Without storage, the answer was never stored.
    removeCard(card);
  });
  fillCard(card, renderAnswer({ ...contents, fetchPicture: createPictureFetcher(inputId, getInput) }, [save, remove]));
}

// Returns the answers that it restored, newest first.
async function restoreAnswers() {
  const ids = earlierAnswerIds.splice(-RESTORED_BATCH_SIZE).reverse();
  const answers = (await Promise.all(ids.map(loadAnswer))).filter(Boolean); // Another tab may have removed some.
  for (const answer of answers) {
    const card = $("answers").appendChild(createCard());
    showAnswer(card, answer, () => loadInput(answer.inputId));
  }
  updateCardList();
  return answers;
}

// The latest answer's files are selected again, for a follow-up question.
async function restoreHistory() {
  earlierAnswerIds = await listAnswerIds();
  const [latest] = await restoreAnswers();
  if (latest) restoreSelection(await loadInput(latest.inputId));
}

$("earlier").addEventListener("click", async () => {
  const count = $("answers").childElementCount;
  await restoreAnswers();
  $("answers").children[count]?.focus();
});
$("clear").addEventListener("click", async () => {
  if (!confirm("Remove all answers, and their files, from this browser?")) return;
  await clearHistory().catch(console.error);
  earlierAnswerIds = [];
  [...$("answers").children].forEach(removeCard);
  updateCardList();
});
restoreHistory().catch(console.error); // If storage is blocked, each new answer's card says so.
