// A GET, or with a body a POST. Throws an error whose message is for the page.
async function request(path, body, patienceMs = 30000) {
  const post = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  // From the origin, since fetch refuses an address that holds a password.
  const response = await fetch(location.origin + path, { ...post, signal: AbortSignal.timeout(patienceMs) }).catch(() => {
    throw new Error("the service does not answer");
  });
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({}));
  throw new Error(Array.isArray(detail) ? detail.map((fault) => fault.msg).join("; ") : detail ?? `error ${response.status}`);
}

// A form with `data-post` is sent as JSON, and shows a refusal in its <output>.
function sendForms(onSent) {
  // By the second click of a double one, another button may lie under the pointer.
  document.addEventListener("click", (event) => event.detail > 1 && event.target.closest("[data-post] button") && event.preventDefault());
  document.addEventListener("submit", async (event) => {
    const form = event.target, output = form.querySelector("output");
    if (!form.dataset.post) return;
    event.preventDefault();
    if (form.ariaBusy) return;
    form.ariaBusy = "true";
    output.value = "";
    try {
      const said = { ...Object.fromEntries(new FormData(form, event.submitter)), case_id: event.submitter?.dataset.case };
      if ("reviewer" in said) said.browser = localStorage.browser ??= Math.random().toString(36).slice(2);
      const response = await request(form.dataset.post, said);
      if ("reviewer" in said) localStorage.reviewer = said.reviewer;
      onSent(form, await response.json());
    } catch (error) {
      output.value = `Not saved: ${error.message}`;
    }
    form.ariaBusy = null;
  });
}
