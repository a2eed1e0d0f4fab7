// Fetches this page again and again, and swaps only what has changed. The address is the only state.
const EVERY_MS = 2000, PATIENCE_MS = 8000;
const search = document.getElementById("search"), rows = document.getElementById("rows"), stale = document.getElementById("stale");
const served = new WeakMap([...rows.children, ...document.querySelectorAll("[data-live]")].map((each) => [each, each.outerHTML]));
let updatedAt = new Date(), timer = 0, latest = 0;

const selfOf = (control) => `${control.closest("[data-key]")?.dataset.key} ${control.dataset.view ?? control.name} ${control.tabIndex}`;
const controlsIn = (element) => [...element.querySelectorAll("a, button, input")];

// The old element if it is still right; else the new one, with what was typed into the old.
function freshest(old, now) {
  if (old && served.get(old) === now.outerHTML) return old;
  served.set(now, now.outerHTML);
  for (const typed of old?.querySelectorAll("input") ?? []) {
    const field = now.querySelector(`input[name="${typed.name}"]`);
    if (field && typed.value !== typed.defaultValue) field.value = typed.value;
  }
  return now;
}

function show(page) {
  const focused = document.activeElement, self = selfOf(focused);
  for (const old of document.querySelectorAll("[data-live]")) {
    const now = freshest(old, page.getElementById(old.id));
    if (now !== old) old.replaceWith(now);
  }
  const before = new Map([...rows.children].map((row) => [row.dataset.key, row]));
  const after = [...page.getElementById("rows").children].map((row) => freshest(before.get(row.dataset.key), row));
  for (const row of before.values()) if (!after.includes(row)) row.remove();
  // The row in use stays in the document while the others move around it.
  const held = after.find((row) => row.contains(focused));
  if (held && after.some((row, index) => rows.children[index] !== row)) {
    held.before(...after.slice(0, after.indexOf(held)));
    held.after(...after.slice(after.indexOf(held) + 1));
  }
  after.forEach((row, index) => rows.children[index] === row || rows.insertBefore(row, rows.children[index] ?? null));
  if (!focused.isConnected) controlsIn(document).find((control) => selfOf(control) === self)?.focus({ preventScroll: true });
}

async function update() {
  const turn = ++latest;
  clearTimeout(timer);
  sessionStorage.worklist = location.search;
  try {
    const text = await (await request(`/${location.search}`, null, PATIENCE_MS)).text();
    if (turn !== latest) return;
    show(new DOMParser().parseFromString(text, "text/html"));
    updatedAt = new Date();
    stale.hidden = true;
    document.getElementById("updated").textContent = `Updated ${updatedAt.toLocaleTimeString()}`;
  } catch (error) {
    if (turn !== latest) return;
    const words = `✖ This list is stale. It was last updated at ${updatedAt.toLocaleString()}: ${error.message}. Trying again…`;
    if (stale.textContent !== words) stale.textContent = words;
    stale.hidden = false;
  }
  timer = setTimeout(update, document.hidden ? 10 * EVERY_MS : EVERY_MS);
}

function followAddress() {
  const asked = new URLSearchParams(location.search);
  for (const field of search.elements) field.value = asked.get(field.name) ?? "";
  update();
}

search.oninput = search.onsubmit = (event) => {
  event.preventDefault();
  const asked = new URLSearchParams(location.search);
  asked.delete("offset");
  for (const { name, value, validity } of search.elements) value && validity.valid ? asked.set(name, value) : asked.delete(name);
  history.replaceState(null, "", `?${asked}`);
  latest++;
  clearTimeout(timer);
  timer = setTimeout(update, 150);
};
document.addEventListener("click", (event) => {
  const link = event.target.closest("a[data-view]");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  history.pushState(null, "", link.href);
  if (link.closest("#paging")) scrollTo(0, 0);
  followAddress();
});
rows.addEventListener("focusin", ({ target }) => {
  const name = target.form?.elements.reviewer;
  if (name) name.value ||= localStorage.reviewer ?? "";
});
sendForms((form) => {
  form.reset();
  update();
});
addEventListener("popstate", followAddress);
addEventListener("pageshow", followAddress);
document.addEventListener("visibilitychange", () => document.hidden || update());
