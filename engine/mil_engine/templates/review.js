const reviewForm = document.getElementById("review"), { note, reviewer, content_hash: scan } = reviewForm.elements;
const draft = `note ${location.pathname} ${scan.value}`; // so that a page which has to be reloaded loses no note

sendForms((form) => {
  if (form !== reviewForm) return location.assign(document.getElementById("back").href);
  note.value = "";
  sessionStorage.removeItem(draft);
  form.inert = true;
  location.reload();
});
note.oninput = () => sessionStorage.setItem(draft, note.value);
// Enter in the name would press the first button, and so agree.
reviewer.onkeydown = (event) => event.key !== "Enter";
addEventListener("beforeunload", (event) => note.value.trim() && event.preventDefault());
addEventListener("pageshow", () => {
  note.value = sessionStorage.getItem(draft) ?? "";
  reviewer.value ||= localStorage.reviewer ?? "";
  document.getElementById("back").search = sessionStorage.worklist ?? "";
});
