// Keeps answers in the browser's IndexedDB. An input's files are stored once, and deleted with its last answer.
// An answer is { id, inputId, contents }, and ids sort by time.

const HISTORY_VERSION = 1; // A change to the stored `contents` needs a new version, and a migration in onupgradeneeded.

const createId = () => `${new Date().toISOString()} ${Math.random()}`;

const database = new Promise((resolve, reject) => {
  const request = indexedDB.open("vabs_fast", HISTORY_VERSION);
  request.onupgradeneeded = () => {
    request.result.createObjectStore("answers", { keyPath: "id" }).createIndex("inputId", "inputId");
    request.result.createObjectStore("inputs", { keyPath: "id" });
  };
  request.onsuccess = () => resolve(request.result);
  request.onerror = () => reject(request.error);
});

// Resolves after the commit, to the result of the request that `operate` returns.
async function runTransaction(mode, operate) {
  const transaction = (await database).transaction(["answers", "inputs"], mode);
  const request = operate(transaction.objectStore("answers"), transaction.objectStore("inputs"));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request?.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

const listAnswerIds = () => runTransaction("readonly", (answers) => answers.getAllKeys());
const loadAnswer = (id) => runTransaction("readonly", (answers) => answers.get(id));
const loadInput = (id) => runTransaction("readonly", (_, inputs) => inputs.get(id));

function storeAnswer(answer, input) {
  return runTransaction("readwrite", (answers, inputs) => {
    answers.put(answer);
    inputs.count(input.id).onsuccess = ({ target }) => target.result === 0 && inputs.put(input);
  });
}

function deleteAnswer({ id, inputId }) {
  return runTransaction("readwrite", (answers, inputs) => {
    answers.delete(id);
    answers.index("inputId").count(inputId).onsuccess = ({ target }) => target.result === 0 && inputs.delete(inputId);
  });
}

function clearHistory() {
  return runTransaction("readwrite", (answers, inputs) => {
    answers.clear();
    inputs.clear();
  });
}
