const filter = document.getElementById("filter");

// A line of pytest's output may be pasted whole: from its summary, from -v, or from xdist's -v.
function typedWords() {
  const outcome = "(?:FAILED|PASSED|ERROR|SKIPPED|XFAIL|XPASS)";
  return filter.value.trim()
    .replace(new RegExp(`^(?:\\[gw\\d+\\] +)?(?:\\[ *\\d+%\\] +)?${outcome} (.*?)(?: - .*)?$`), "$1")
    .replace(new RegExp(`^(.*::.*?)(?: <- \\S+)? ${outcome}\\b.*$`), "$1")
    .replace(/^['"]|['"]$/g, "")
    .replace(/^\.\//, "")
    .toLowerCase()
    .split(/\s+/);
}

function applyFilter() {
  const words = typedWords();
  const rows = [...document.querySelectorAll("#grid tbody tr")];
  for (const row of rows) {
    const text = `${row.dataset.ids} ${[...row.cells].map(cell => cell.textContent).join(" ")}`;
    row.hidden = !words.every(word => text.toLowerCase().includes(word));
  }
  document.getElementById("no-match").hidden = rows.some(row => !row.hidden);
}

function openCard(hash) {
  const target = document.getElementById(hash.slice(1));
  for (let card = target?.closest("details"); card; card = card.parentElement.closest("details")) {
    card.open = true;
  }
  target?.scrollIntoView();
}

filter?.addEventListener("input", () => {
  applyFilter();
  history.replaceState({ filter: filter.value }, "");
});
// After Back or a reload, a browser restores the field late or not at all, and fires no event.
addEventListener("pageshow", () => {
  if (filter) {
    filter.value = history.state?.filter ?? filter.value;
    applyFilter();
  }
  if (!history.state?.filter) openCard(location.hash);
});
addEventListener("hashchange", () => openCard(location.hash));
// A second click on one link changes no hash.
addEventListener("click", event => openCard(event.target.closest("a")?.hash ?? ""));
