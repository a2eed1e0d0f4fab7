const reviewForm = document.getElementById("review"), historyList = document.getElementById("history");
const { note, reviewer, model_label: modelLabel } = reviewForm.elements;

function showReviews(reviews) {
  historyList.replaceChildren(...reviews.reverse().map((review, index) => {
    const item = document.createElement("li"), verdict = document.createElement("b");
    const words = review.label === review.model_label ? "Agreed:" : "Corrected to";
    verdict.textContent = `${index ? "Earlier:" : `✓ ${words}`} ${review.label}`;
    const when = review.reviewed_at.slice(0, 16).replace("T", " ");
    item.append(verdict, `\n${[review.reviewer, when].filter(Boolean).join(", ")}`, review.note && `\n${review.note}`);
    if (!index && review.model_label !== modelLabel.value) {
      item.append(`\nThe model then said ${review.model_label}, and now says ${modelLabel.value}.`);
      item.classList.toggle("reopened", review.label !== modelLabel.value);
    }
    return item;
  }));
}

sendForms((form, answer) => {
  if (form !== reviewForm) return location.assign(document.getElementById("back").href);
  localStorage.reviewer = reviewer.value;
  note.value = "";
  showReviews(answer);
});
// Enter in the name would press the first button, and so agree.
reviewer.onkeydown = (event) => event.key !== "Enter";
addEventListener("beforeunload", (event) => note.value.trim() && event.preventDefault());
addEventListener("pageshow", async () => {
  reviewer.value ||= localStorage.reviewer ?? "";
  document.getElementById("back").search = sessionStorage.worklist ?? "";
  try {
    showReviews(await (await request(reviewForm.dataset.post)).json());
  } catch (error) {
    reviewForm.querySelector("output").value = `Earlier reviews cannot be shown: ${error.message}`;
  }
});
