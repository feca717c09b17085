// Sorts and filters the table of students in report.html.
const table = document.getElementById("class");
const rows = [...table.tBodies[0].rows];
const [search, status, failed] = ["search", "status", "failed"].map((id) => document.getElementById(id));
const collator = new Intl.Collator(undefined, { numeric: true });

function filter() {
  const words = search.value.trim().toLowerCase();
  const has = (list, wanted) => !wanted || list.split(" ").includes(wanted);
  for (const row of rows) {
    const text = `${row.cells[0].textContent} ${row.cells[4].textContent}`.toLowerCase();
    const fits = has(row.dataset.status, status.value) && has(row.dataset.failures, failed.value);
    row.hidden = !(fits && text.includes(words));
  }
  const shown = rows.filter((row) => !row.hidden).length;
  document.getElementById("shown").textContent = `${shown} of ${rows.length} shown`;
}

function sortBy(header) {
  const direction = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of header.parentElement.cells) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
  const compare = header.classList.contains("number") ? (a, b) => a - b : collator.compare;
  rows.sort((one, other) => {
    const [a, b] = [one, other].map((row) => row.cells[header.cellIndex].textContent.trim());
    return a && b ? direction * compare(a, b) : !a - !b; // an empty cell is no 0, and goes last
  });
  table.tBodies[0].append(...rows);
}

for (const control of [search, status, failed]) control.addEventListener("input", filter);
for (const header of table.tHead.rows[0].cells) {
  if (header.querySelector("button")) header.addEventListener("click", () => sortBy(header));
}
for (const link of document.querySelectorAll("a[data-failed]")) {
  link.addEventListener("click", () => {
    [search.value, status.value, failed.value] = ["", "", link.dataset.failed];
    filter();
  });
}
addEventListener("pageshow", filter); // the browser puts back the controls' values after "Back"
filter();
