const byId = (id) => document.getElementById(id);
const viewer = byId("viewer");
const { width, height, downsample } = viewer.dataset;
let x = 0, y = 0, scale = 1;

function draw() {
  byId("stage").style.transform = `translate(${x}px, ${y}px) scale(${scale})`;
}

function centre(column, row, newScale) {
  scale = newScale;
  x = viewer.clientWidth / 2 - column * scale;
  y = viewer.clientHeight / 2 - row * scale;
  draw();
}

function fit() {
  centre(width / 2, height / 2, Math.min(viewer.clientWidth / width, viewer.clientHeight / height));
}

function zoom(factor, left = viewer.clientWidth / 2, top = viewer.clientHeight / 2) {
  factor = Math.min(Math.max(scale * factor, 0.05), 40) / scale;
  x = left - (left - x) * factor;
  y = top - (top - y) * factor;
  scale *= factor;
  draw();
}

viewer.addEventListener("wheel", (event) => {
  event.preventDefault();
  zoom(event.deltaY < 0 ? 1.25 : 0.8, event.offsetX, event.offsetY);
}, { passive: false });
viewer.onpointerdown = (event) => viewer.setPointerCapture(event.pointerId);
viewer.onpointermove = (event) => {
  if (!viewer.hasPointerCapture(event.pointerId)) return;
  x += event.movementX;
  y += event.movementY;
  draw();
};
byId("zoom-in").onclick = () => zoom(1.5);
byId("zoom-out").onclick = () => zoom(1 / 1.5);
byId("fit").onclick = fit;
byId("opacity").oninput = (event) => { byId("scores").style.opacity = event.target.value; };
byId("show-left-out")?.addEventListener("change", (event) => { byId("left-out").hidden = !event.target.checked; });
for (const patch of document.querySelectorAll(".patch")) {
  patch.onclick = () => {
    centre(patch.dataset.x / downsample, patch.dataset.y / downsample, Math.max(scale, 4));
    viewer.scrollIntoView({ block: "nearest" });
  };
}
fit();
