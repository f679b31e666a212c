// Makes a report interactive, in place. Without this script the report is still whole. It follows viewer.js.

const PATIENCE_MS = 2000;

// A notebook takes the arrows, Enter and the letters as commands. In a report it keeps only Escape and the chords.
function isOurs(event) {
  const isChord = event.ctrlKey || event.metaKey || event.altKey || (event.shiftKey && event.key === "Enter");
  return !isChord && event.key !== "Escape";
}

function keepKeys() {
  // JupyterLab may look at a key before its target does, and then heeds only this attribute.
  addEventListener("keydown", (event) => {
    const report = event.target.closest?.(".lm, .lm-panel");
    if (!report) return;
    report.toggleAttribute("data-lm-suppress-shortcuts", isOurs(event));
    report.onkeydown = (key) => {
      if (isOurs(key)) key.stopPropagation();
      if (key.key === "Escape") report.parentElement.closest("[tabindex]")?.focus({ preventScroll: true });
    };
  }, true);
}

// An image can neither follow the theme nor show its values under the pointer.
function inlineChart(image) {
  const chart = parseSvg(new TextDecoder().decode(fromBase64(image.src.split(",")[1])));
  chart.removeAttribute("style");
  image.replaceWith(chart);
}

function addChoice(findings) {
  const sections = [...findings.children], panel = findings.closest(".lm-panel");
  const rows = sections.map((section, index) => element("div", { role: "option" },
    element("span", {}, `${index + 1}. ${section.querySelector(".lm-title").textContent}`),
    element("span", { class: "lm-faint" }, section.querySelector(".lm-amount").textContent)));
  const list = element("div", { class: "lm-choice", role: "listbox", "aria-label": "Findings" }, ...rows);
  let chosen = 0;

  // The inspector learns of the choice through a widget, which may be drawn later, or recall an earlier choice.
  function tellKernel() {
    const select = panel?.querySelector(".lm-inspected select");
    if (!select || select.selectedIndex === chosen) return;
    select.selectedIndex = chosen;
    select.dispatchEvent(new Event("change", { bubbles: true }));
  }

  function choose(index) {
    chosen = clamp(index, 0, rows.length - 1);
    rows.forEach((row, at) => {
      filled(row, { "aria-selected": at === chosen, tabindex: at === chosen ? 0 : -1 }, []);
      sections[at].hidden = at !== chosen;
    });
    tellKernel();
  }

  rows.forEach((row, index) => (row.onclick = () => choose(index)));
  list.onkeydown = (event) => {
    const index = { ArrowDown: chosen + 1, ArrowUp: chosen - 1, Home: 0, End: rows.length }[event.key];
    if (index === undefined || !isOurs(event)) return;
    event.preventDefault();
    choose(index);
    rows[chosen].focus();
  };
  for (const name of ["focusin", "pointerdown"]) panel?.addEventListener(name, tellKernel);
  findings.before(list);
  choose(0);
}

function addFilter(table) {
  const search = element("input", { type: "search", placeholder: "Filter by type", "aria-label": "Filter by type" });
  search.oninput = () => {
    const wanted = search.value.trim().toLowerCase();
    for (const cell of table.querySelectorAll("td:first-child")) {
      cell.parentElement.hidden = !cell.textContent.toLowerCase().includes(wanted);
    }
  };
  table.before(search);
}

// A widget is not told that its kernel is busy, or was shut down. But then a click changes nothing.
function noticeSilence(panel) {
  const notice = element("p", { class: "lm lm-notice", role: "status" },
    "The kernel has not answered. It is busy, or it has been shut down.");
  let timer;
  const answers = new MutationObserver(() => {
    answers.disconnect();
    clearTimeout(timer);
    notice.remove();
  });
  panel.addEventListener("click", ({ target }) => {
    const section = target.closest(".widget-button")?.closest(".lm-needs-kernel");
    if (!section) return;
    clearTimeout(timer);
    timer = setTimeout(() => section.before(notice), PATIENCE_MS);
    answers.observe(section, { subtree: true, childList: true, attributeFilter: ["class", "style"] });
  }, true);
}

function start(report) {
  const each = (selector, action) => report.querySelectorAll(selector).forEach(action);
  each(".lm-charts img", inlineChart);
  each(".lm-findings", addChoice);
  each(".lm-types", addFilter);
  each(".lm-diagram[data-views]", async (frame) => new Viewer(frame, await unpack(frame.dataset.views)));
  const panel = report.closest(".lm-panel");
  if (panel) noticeSilence(panel);
}

// The element of this name is the last in a report, so all the rest is there when it arrives.
function install(name) {
  if (customElements.get(name)) return;
  keepKeys();
  customElements.define(name, class extends HTMLElement {
    connectedCallback() {
      const report = this.parentElement;
      this.remove();
      start(report);
    }
  });
}
