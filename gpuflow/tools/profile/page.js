"use strict";

const all = (selector) => [...document.querySelectorAll(selector)];

function zoom(section, way) {
  const view = section.querySelector(".view");
  const content = view.querySelector(".zoomed");
  const before = content.getBoundingClientRect().width;
  const centre = (view.scrollLeft + view.clientWidth / 2) / before;
  const least = Math.min(view.clientWidth, content.viewBox?.baseVal.width ?? Infinity);
  const after = Math.max({ in: before * 2, out: before / 2, fit: 0 }[way], least);
  content.style.width = `${after}px`;
  view.scrollLeft = centre * after - view.clientWidth / 2;
}

// Marks a step and its edges everywhere, and scrolls the other views to it.
function choose(clicked) {
  for (const edge of all(".edge")) {
    edge.classList.toggle("chosen", [edge.dataset.from, edge.dataset.to].includes(clicked.dataset.step));
  }
  const shown = new Set([clicked.closest(".view")]);
  for (const each of all("[data-step]")) {
    const same = each.dataset.step === clicked.dataset.step;
    const view = each.closest(".view");
    each.classList.toggle("chosen", same);
    if (same && !shown.has(view)) {
      shown.add(view);
      const own = each.getBoundingClientRect();
      const frame = view.getBoundingClientRect();
      view.scrollBy(
        own.left - frame.left + (own.width - frame.width) / 2,
        own.top - frame.top + (own.height - frame.height) / 2,
      );
    }
  }
}

// Numbers sort from the largest; the first column gives the order of the plan back.
function sortBy(column) {
  const key = (row) => row.cells[column].dataset.key;
  const rows = all("tbody tr").sort((a, b) => key(b) - key(a) || key(a).localeCompare(key(b)));
  document.querySelector("tbody").append(...rows);
}

document.addEventListener("click", ({ target }) => {
  if (target.dataset.zoom) zoom(target.closest("section"), target.dataset.zoom);
  else if (target.matches("th")) sortBy(target.cellIndex);
  else if (target.closest("[data-step]")) choose(target.closest("[data-step]"));
});

document.querySelector("input").addEventListener("input", ({ target }) => {
  for (const row of all("tbody tr")) row.hidden = !row.dataset.step.includes(target.value);
});
