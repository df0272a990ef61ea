"use strict";
const search = document.getElementById("search");
const count = document.getElementById("count");
const rows = [...document.querySelectorAll("#skills tbody tr")];
const marks = [...document.querySelectorAll("[data-skill]")];
const fold = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();
const names = rows.map((row) => fold(row.dataset.name));

function filter() {
  const words = fold(search.value).split(/\s+/).filter(Boolean);
  const found = names.map((name) => words.every((word) => name.includes(word)));
  rows.forEach((row, place) => (row.hidden = !found[place]));
  for (const mark of marks) {
    mark.classList.toggle("found", words.length > 0 && found[mark.dataset.skill]);
  }
  document.body.classList.toggle("searching", words.length > 0);
  count.textContent = `${found.filter(Boolean).length} of ${rows.length} skills`;
}

search.addEventListener("input", filter);
for (const mark of marks) {
  mark.addEventListener("click", () => {
    search.value = rows[mark.dataset.skill].dataset.name;
    filter();
    search.scrollIntoView({ block: "start" });
  });
}
filter();
