// Draws the scene. The controls and the camera are the only state, and the address keeps both for Back and Forward.
const byId = (id) => document.getElementById(id);
const scene = JSON.parse(byId("scene").textContent);
const canvas = byId("picture"), map = byId("map"), controls = [...document.querySelectorAll("#controls input")];
const bounds = tiles ? [0, 0, tiles.width, tiles.height] : scene.box;
const camera = new Camera(canvas, bounds, redraw);
const MAP_PX = 170, BAR_PX = 150, OUTLINE = "#00e05a", POSITIVE = "#ff4d4d";
let chosen = -1, frame = 0, remembering = 0;

function loaded(picture) {
  if (!picture) return null;
  const image = Object.assign(new Image(), { onload: redraw, src: picture.uri });
  return { image, box: picture.box, get step() { return picture.box[2] / image.naturalWidth; } };
}
const [overview, scores, leftOut] = [scene.overview, scene.scores, scene.left_out].map(loaded);
const closeUps = scene.spots.map((spot) => loaded(spot.close_up)).filter(Boolean);
const pieces = [...document.querySelectorAll("[data-piece]")].map((button) => ({ button, box: JSON.parse(button.dataset.piece) }));

function redraw() {
  byId("viewer").ariaBusy = "true";
  frame ||= requestAnimationFrame(draw);
}

// A canvas as a pen that takes level-0 pixels. Edges fall on whole device pixels, so that tiles leave no seam.
function penFor(target, [left, top], scale) {
  const ratio = devicePixelRatio, context = target.getContext("2d");
  target.width = Math.round(target.clientWidth * ratio);
  target.height = Math.round(target.clientHeight * ratio);
  const at = (x, y) => [Math.round((x - left) * scale * ratio), Math.round((y - top) * scale * ratio)];
  const place = ([x, y, width, height]) => {
    const from = at(x, y), to = at(x + width, y + height);
    return [...from, to[0] - from[0], to[1] - from[1]];
  };
  return {
    context, place,
    image(layer, { alpha = 1, smooth = true } = {}) {
      if (!layer?.image.width || layer.image.complete === false) return;
      Object.assign(context, { globalAlpha: alpha, imageSmoothingEnabled: smooth, imageSmoothingQuality: "medium" });
      context.drawImage(layer.image, ...place(layer.box));
      context.globalAlpha = 1;
    },
    outline(rings, colour, width, dashes = []) {
      const path = new Path2D();
      for (const ring of rings) {
        ring.forEach((corner, index) => path[index ? "lineTo" : "moveTo"](...at(...corner)));
        path.closePath();
      }
      context.setLineDash(dashes.map((length) => length * ratio));
      for (const [strokeStyle, thickness] of [["#10151d", width + 2], [colour, width]]) {
        Object.assign(context, { strokeStyle, lineWidth: thickness * ratio, lineJoin: "round" }).stroke(path);
      }
    },
    tag(text, box, colour) {
      // A corner at the very edge of the view keeps its number in sight.
      const side = 18 * ratio, width = Math.max(side, (8 * `${text}`.length + 6) * ratio);
      const [x, y] = place(box).map((each, axis) => (each < 0 ? each : Math.max(each, axis ? side : width)));
      Object.assign(context, { font: `bold ${12 * ratio}px sans-serif`, textAlign: "center", textBaseline: "middle" });
      Object.assign(context, { fillStyle: "#10151d" }).fillRect(x - width, y - side, width, side);
      Object.assign(context, { fillStyle: colour }).fillText(text, x - width / 2, y - side / 2 + ratio);
    },
  };
}

const ringOf = ([x, y, width, height]) => [[x, y], [x + width, y], [x + width, y + height], [x, y + height]];

// Returns what the reader must know about the pixels shown.
function drawTissue(pen) {
  const layers = tiles ? tiles.visible(camera.box, camera.scale * devicePixelRatio) : closeUps;
  const hasPixels = Boolean(scene.left_out); // else the overview only marks where the patches lie
  Object.assign(pen.context, { fillStyle: "#fff" }).fillRect(...pen.place(bounds));
  if (hasPixels || !tiles) pen.image(overview, { smooth: hasPixels });
  for (const layer of layers) {
    if (layer.failure) Object.assign(pen.context, { fillStyle: "#566072b0" }).fillRect(...pen.place(layer.box));
    else pen.image(layer);
  }
  const failure = layers.find((layer) => layer.failure)?.failure;
  if (failure) return `The grey squares are not shown: ${failure}`;
  if (tiles) return "";
  if (!hasPixels) return "Only the patches' places are stored, not their pixels.";
  return overview.step > 1 && camera.scale * overview.step > 3 ? "Only the surroundings of the top regions are stored at full resolution." : "";
}

function drawFindings(pen) {
  if (byId("show-left-out")?.checked) pen.image(leftOut, { smooth: false });
  // The colour is strong while a patch is a speck, and thins as it grows, so that its cells can be read.
  const patchPx = scene.spots[0].peak[2] * camera.scale, strength = Math.max(0.3, Math.min(1.7, (24 / patchPx) ** 0.6));
  if (byId("show-scores").checked) pen.image(scores, { alpha: Math.min(1, byId("opacity").value * strength), smooth: scores.step * camera.scale < 1 });
  if (!byId("show-outlines").checked) return;
  pieces.forEach(({ button, box }, index) => {
    const isPositive = "positive" in button.dataset, colour = isPositive ? POSITIVE : "#fff";
    pen.outline([ringOf(box)], colour, isPositive ? 3 : 1, [8, 8]);
    pen.tag(`P${index + 1}`, box, colour);
  });
  scene.spots.forEach((spot, index) => {
    const isChosen = index === chosen;
    if (!isChosen && !(spot.is_region && index < 9)) return;
    pen.outline(spot.rings, isChosen ? OUTLINE : "#fff", isChosen ? 3 : 2);
    if (isChosen && spot.patches > 1 && patchPx > 24) pen.outline([ringOf(spot.peak)], "#fff", 2, [8, 8]);
    pen.tag(index + 1, spot.rings[0].reduce((one, other) => (other[0] + other[1] < one[0] + one[1] ? other : one)).concat(0, 0), isChosen ? OUTLINE : "#fff");
  });
}

function drawMap() {
  const scale = MAP_PX / Math.max(bounds[2], bounds[3]);
  Object.assign(map.style, { width: `${bounds[2] * scale}px`, height: `${bounds[3] * scale}px` });
  const pen = penFor(map, bounds, scale), [x, y, width, height] = camera.box, least = 6 / scale;
  pen.image(overview);
  if (byId("show-scores").checked) pen.image(scores);
  const grown = Math.max(0, least - Math.min(width, height)) / 2;
  pen.outline([ringOf([x - grown, y - grown, width + 2 * grown, height + 2 * grown])], "#fff", 2);
  map.style.visibility = camera.scale > camera.fitting(bounds) * 1.01 ? "visible" : "hidden";
}

// By the scanners' convention, 0.5 µm for each pixel is 20x.
function drawScale() {
  const perPixel = (scene.mpp ?? 1) / camera.scale, power = 10 ** Math.floor(Math.log10(BAR_PX * perPixel));
  const length = [5, 2, 1].map((first) => first * power).find((each) => each <= BAR_PX * perPixel);
  byId("bar").style.width = `${length / perPixel}px`;
  byId("length").textContent = !scene.mpp ? `${length} px` : length >= 1000 ? `${length / 1000} mm` : `${length} µm`;
  const digital = camera.scale > 1.001 ? " (enlarged)" : "";
  byId("magnification").textContent = scene.mpp ? `${Number((10 / perPixel).toPrecision(2))}×${digital}` : "";
}

function draw() {
  frame = 0;
  const pen = penFor(canvas, camera.box, camera.scale), note = drawTissue(pen);
  drawFindings(pen);
  drawMap();
  drawScale();
  if (byId("viewer-note").textContent !== note) byId("viewer-note").textContent = note;
  byId("viewer-note").hidden = !note;
  byId("left-out-legend").hidden = !byId("show-left-out")?.checked;
  for (const button of document.querySelectorAll("#spots button")) button.ariaCurrent = Number(button.dataset.spot) === chosen;
  byId("viewer").ariaBusy = Boolean(tiles?.loading);
  clearTimeout(remembering);
  remembering = setTimeout(remember, 300);
}

function remember() {
  const state = new URLSearchParams({ x: camera.x.toFixed(1), y: camera.y.toFixed(1), scale: camera.scale.toPrecision(6), region: chosen + 1 });
  for (const control of controls) state.set(control.id, control.type === "checkbox" ? Number(control.checked) : control.value);
  if (location.hash !== `#${state}`) history.replaceState(null, "", `#${state}`);
}

function recall() {
  const state = new URLSearchParams(location.hash.slice(1)), number = (name) => Number.parseFloat(state.get(name));
  for (const control of controls.filter((each) => state.has(each.id))) {
    if (control.type === "checkbox") control.checked = state.get(control.id) === "1";
    else control.value = state.get(control.id);
  }
  chosen = scene.spots[number("region") - 1] ? number("region") - 1 : -1;
  if (["x", "y", "scale"].map(number).every(Number.isFinite)) camera.goTo(number("x"), number("y"), number("scale"));
  else camera.fit();
}

function choose(index) {
  const { box } = scene.spots[chosen = (index + scene.spots.length) % scene.spots.length];
  byId("show-outlines").checked = true;
  camera.centre(box, Math.min(1, 0.7 * camera.fitting(box)));
  document.querySelectorAll("#spots button")[chosen].scrollIntoView({ block: "nearest" });
  byId("viewer").scrollIntoView({ block: "nearest" });
}

function showCells() {
  if (chosen < 0) choose(0);
  camera.centre(scene.spots[chosen].peak, 1);
}

const KEYS = {
  n: () => choose(chosen + 1), p: () => choose(Math.max(chosen, 0) - 1), c: showCells, f: () => camera.fit(),
  h: () => byId("show-scores").click(), o: () => byId("show-outlines").click(), l: () => byId("show-left-out")?.click(),
  "+": () => camera.zoom(2), "=": () => camera.zoom(2), "-": () => camera.zoom(0.5),
  arrowleft: () => camera.pan(-120, 0), arrowright: () => camera.pan(120, 0),
  arrowup: () => camera.pan(0, -120), arrowdown: () => camera.pan(0, 120),
  ...Object.fromEntries(scene.spots.slice(0, 9).map((_, index) => [index + 1, () => choose(index)])),
};
document.addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase(), { target } = event;
  const isTyping = target.matches("textarea, input:not([type=checkbox], [type=range])") || (target.type === "range" && key.startsWith("arrow"));
  if (isTyping || event.ctrlKey || event.metaKey || event.altKey || !KEYS[key]) return;
  event.preventDefault();
  KEYS[key]();
});
for (const [id, key] of Object.entries({ "zoom-in": "+", "zoom-out": "-", fit: "f", cells: "c" })) byId(id).onclick = KEYS[key];
for (const button of document.querySelectorAll("[data-spot]")) button.onclick = () => choose(Number(button.dataset.spot));
for (const { button, box } of pieces) {
  button.onclick = () => {
    camera.centre(box, Math.min(1, 0.9 * camera.fitting(box)));
    byId("viewer").scrollIntoView({ block: "nearest" });
  };
}
for (const image of document.querySelectorAll("[data-close-up]")) {
  const { close_up: { uri, box }, peak } = scene.spots[image.dataset.closeUp], share = (length) => `${100 * length / peak[2]}%`;
  image.src = uri;
  if (image.closest(".peak")) Object.assign(image.style, { width: share(box[2]), left: share(box[0] - peak[0]), top: share(box[1] - peak[1]) });
}
map.onpointerdown = map.onpointermove = (event) => {
  if (event.type === "pointerdown") map.setPointerCapture(event.pointerId);
  if (!map.hasPointerCapture(event.pointerId)) return;
  camera.goTo(bounds[0] + bounds[2] * event.offsetX / map.clientWidth, bounds[1] + bounds[3] * event.offsetY / map.clientHeight);
};
byId("controls").oninput = redraw;
if (tiles) tiles.onLoad = redraw;
new ResizeObserver(redraw).observe(canvas);
addEventListener("hashchange", recall);
addEventListener("pageshow", redraw);
addEventListener("beforeunload", remember);
recall();
