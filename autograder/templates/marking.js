// Marks in marking/QUESTION.html. The page has no server: it keeps drafts in the browser, and saves written.csv.
const { columns, rows, points } = JSON.parse(document.getElementById("data").textContent);
const [QUESTION, SCORE, COMMENT] = ["question", "score", "comment"].map((name) => columns.indexOf(name));
const cards = [...document.querySelectorAll("[data-row]")];
const folder = location.pathname.replace(/[^/]*$/, "");
const say = (text) => (document.getElementById("message").textContent = text);
let unsaved = false;

const keyOf = (row) => JSON.stringify([folder, row.id, row.cells[QUESTION]]);
// A draft holds only until a run of the grader changes the row, so that an old one never undoes a newer mark.
const baseOf = (row) => JSON.stringify(row.cells);

function draftOf(row) {
  try {
    const draft = JSON.parse(localStorage.getItem(keyOf(row)));
    if (draft && draft.base !== baseOf(row)) localStorage.removeItem(keyOf(row));
    else if (draft) return draft;
  } catch {} // a browser may give a local file no storage
  return null;
}

const markOf = (row) => row.typed ?? draftOf(row) ?? { score: row.cells[SCORE], comment: row.comment };

function isValid(score) {
  return score === "" || (/^(\d+[.,]?\d*|[.,]\d+)$/.test(score) && Number(score.replace(",", ".")) <= points);
}

function show(card) {
  const row = rows[card.dataset.row];
  const { score } = markOf(row);
  const valid = isValid(score) || score === row.cells[SCORE]; // the formgrader may have given more
  card.querySelector(".score").setAttribute("aria-invalid", !valid);
  card.querySelector(".problem").textContent = valid ? "" : `Give a number from 0 to ${points}.`;
  card.className = `card ${!valid ? "failed" : score !== "" || "blank" in card.dataset ? "passed" : "open"}`;
}

function count() {
  const marked = document.querySelectorAll(".card.passed").length;
  document.getElementById("progress").textContent = `${marked} of ${cards.length} marked${unsaved ? ", not saved" : ""}`;
}

function edit(card) {
  const row = rows[card.dataset.row];
  const [score, comment] = [".score", ".comment"].map((field) => card.querySelector(field).value.trim());
  row.typed = { score, comment, base: baseOf(row) };
  try {
    localStorage.setItem(keyOf(row), JSON.stringify(row.typed));
  } catch {}
  unsaved = true;
  say("");
  show(card);
  count();
}

function go(card) {
  if (!card) return document.getElementById("save").focus();
  card.scrollIntoView({ block: "start" });
  card.querySelector(".score").focus({ preventScroll: true });
  card.querySelector(".score").select();
}

function csv() {
  // Where the decimal mark is a comma, Excel opens only a file with semicolons.
  const [decimal, separator] = (1.5).toLocaleString().includes(",") ? [",", ";"] : [".", ","];
  const quoted = (cell) => (/["\r\n]/.test(cell) || cell.includes(separator) ? `"${cell.replaceAll('"', '""')}"` : cell);
  const lines = rows.map((row) => {
    const [cells, { score, comment }] = [[...row.cells], markOf(row)];
    cells[SCORE] = score.replace(/[.,]/, decimal);
    cells[COMMENT] = /^[=+\-@]/.test(comment) ? `'${comment}` : comment; // or a spreadsheet would run it
    return cells;
  });
  const text = [columns, ...lines].map((cells) => `${cells.map(quoted).join(separator)}\r\n`).join("");
  return /[^\0-\x7f]/.test(text) ? `\ufeff${text}` : text;
}

function save() {
  const wrong = document.querySelector(".card.failed");
  if (wrong) {
    say("Not saved: a score is out of range.");
    return go(wrong);
  }
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([csv()], { type: "text/csv" }));
  link.download = "written.csv";
  link.click();
  unsaved = false;
  say("written.csv is in your downloads. Move it next to report.html, and grade again.");
  count();
}

cards.forEach((card, index) => {
  const row = rows[card.dataset.row];
  const { score, comment } = markOf(row);
  card.querySelector(".score").value = score;
  card.querySelector(".comment").value = comment;
  if (draftOf(row)) say("Marks that you typed here earlier are shown. The grader has not read them yet.");
  card.addEventListener("input", () => edit(card));
  card.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.isComposing || event.altKey) return;
    event.preventDefault();
    if (event.shiftKey) go(cards[Math.max(0, index - 1)]);
    else if (!card.classList.contains("failed")) go(cards[index + 1]);
  });
  show(card);
});
document.getElementById("save").addEventListener("click", save);
addEventListener("keydown", (event) => {
  if ((event.ctrlKey || event.metaKey) && event.key.toLowerCase() === "s") {
    event.preventDefault();
    save();
  }
});
addEventListener("beforeunload", (event) => unsaved && event.preventDefault());
count();
document.querySelector(".card.open .score")?.focus({ preventScroll: matchMedia("(max-width: 56rem)").matches });
