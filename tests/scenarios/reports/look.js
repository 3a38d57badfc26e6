// Measures the page in the frame, and leaves what it saw in an <output> element.
window.addEventListener("load", async () => {
  const view = frames[0], page = view.document, all = query => [...page.querySelectorAll(query)];

  const luminance = colour => {
    const [r, g, b] = colour.match(/[\d.]+/g).map(x => x / 255)
      .map(x => x <= 0.04045 ? x / 12.92 : ((x + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b;
  };
  const ground = luminance(view.getComputedStyle(page.body).backgroundColor);
  const colours = new Set(all("p, a, td, th, pre, summary").map(x => view.getComputedStyle(x).color));
  const contrasts = [...colours].map(luminance)
    .map(x => (Math.max(x, ground) + 0.05) / (Math.min(x, ground) + 0.05));

  await new Promise(done => setTimeout(done, 50));
  const links = all("a"), box = element => element.getBoundingClientRect();
  const seen = {
    text: page.body.innerText,
    isDark: ground < 0.5,
    leastContrast: Math.min(...contrasts),
    linksOnFirstScreen: links.filter(x => box(x).bottom < 800).map(x => x.textContent),
    rows: all("#grid tbody th").map(x => x.textContent),
  };

  const cards = all("details[id^=failure], details[id^=error]");
  cards.forEach(card => { card.open = false; });
  links.forEach(link => link.click());
  seen.linksOpenTheirCards = cards.every(card => card.open);
  seen.pageWidth = page.documentElement.scrollWidth;
  seen.hasInnerScroll = all("body *").some(x => view.getComputedStyle(x).overflowY === "auto");
  const names = all("#grid tbody th, #failing tbody th, body > details > summary");
  seen.narrowestName = Math.min(...names.map(x => box(x).width));
  seen.cards = Object.fromEntries(cards.map(card => [
    card.textContent.match(/::(\w+)/)[1] + (card.id.startsWith("error") ? " raises" : ""),
    {
      text: card.innerText,
      charts: card.querySelectorAll("svg").length,
      labels: [...card.querySelectorAll("svg text")].map(x => x.textContent),
    },
  ]));

  all("details").forEach(card => { card.open = true; });  // a closed one has no layout
  seen.clippedLabels = all("svg text").filter(text => {
    const inner = box(text), outer = box(text.closest("svg"));
    return inner.left < outer.left || inner.right > outer.right
      || inner.top < outer.top || inner.bottom > outer.bottom;
  }).map(text => text.textContent);
  seen.brokenLinks = links.filter(x => !page.getElementById(x.hash.slice(1))).length;
  seen.borders = Object.fromEntries(all("body > details").map(card => [
    card.textContent.trim().split(":")[0], view.getComputedStyle(card).borderLeftColor,
  ]));

  const filter = page.getElementById("filter"), count = text => {
    filter.value = text;
    filter.dispatchEvent(new Event("input"));
    return all("#grid tbody tr").filter(row => row.offsetHeight).length;
  };
  seen.filters = filter && {
    passed: count("passed"),
    failed: count("failed"),
    pasted: count("FAILED test_it.py::test_many[10][width=2] - AssertionError"),
    verbose: count("test_it.py::test_many[10][width=2] PASSED       [ 12%]"),
    xdist: count("[gw1] [  2%] PASSED test_it.py::test_many[10][width=2] "),
    nothing: [count("no such test"), page.body.innerText.includes("No test matches")],
    cleared: [count(""), page.body.innerText.includes("No test matches")],
  };
  if (filter) {
    count("test_curve");
    const address = view.location.href;
    await loaded(() => { view.location.href = "elsewhere.html"; });
    await loaded(() => view.history.back());
    seen.rowsAfterBack = frames[0].document.querySelectorAll("#grid tbody tr:not([hidden])").length;
    const last = cards.at(-1).id;
    await loaded(() => { view.location.href = `${address.split("#")[0]}?again#${last}`; });
    seen.addressOpensItsCard = frames[0].document.getElementById(last).open;
  }
  document.body.appendChild(document.createElement("output")).textContent = JSON.stringify(seen);
});

function loaded(navigate) {
  return new Promise(done => {
    document.querySelector("iframe").onload = () => setTimeout(done, 50);
    navigate();
  });
}
