// Search and filter each run's samples, and show those that match a page at a time.
const PAGE = 20;
const normalized = text => text.replace(/\s+/g, " ").toLowerCase();

for (const browser of document.querySelectorAll(".browser")) {
  const search = browser.querySelector("input"), more = browser.querySelector("button");
  const filters = [...browser.querySelectorAll("select")];
  const samples = [...browser.querySelectorAll(".sample")];
  const texts = new Map(samples.map(sample => [sample, normalized(sample.textContent)]));
  let limit = PAGE;

  const show = count => {
    const words = normalized(search.value);
    const matches = samples.filter(sample =>
      texts.get(sample).includes(words) &&
      filters.every(filter => !filter.value || sample.dataset[filter.name] === filter.value));
    const shown = new Set(matches.slice(0, limit = count));
    for (const sample of samples) sample.hidden = !shown.has(sample);
    more.hidden = matches.length <= limit;
    browser.querySelector("output").textContent = `${matches.length} found`;
  };
  browser.addEventListener("input", () => show(PAGE));
  more.addEventListener("click", () => show(limit + 5 * PAGE));
  show(PAGE);
}
