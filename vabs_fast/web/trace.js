// The saved page: one answer.

const contents = JSON.parse($("contents").textContent);
document.title = joinTexts(contents.question, contents.filenames.join(", "));
$("answers").append(createElement("article", { class: "card" }, ...renderAnswer(contents)));
