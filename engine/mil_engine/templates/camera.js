// What part of the slide a canvas shows, and the gestures that change it. Places are level-0 pixels.
class Camera {
  static MOST_ENLARGED = 4;

  constructor(canvas, bounds, onChange) {
    Object.assign(this, { canvas, bounds, onChange, x: 0, y: 0, scale: 1 });
    const pointers = new Map();
    canvas.addEventListener("wheel", (event) => {
      event.preventDefault();
      const pixels = event.deltaY * (event.deltaMode ? 33 : 1);
      this.zoom(1.25 ** Math.max(-2, Math.min(2, -pixels / 100)), event.offsetX, event.offsetY);
    }, { passive: false });
    canvas.ondblclick = (event) => this.zoom(2, event.offsetX, event.offsetY);
    canvas.onpointerdown = (event) => {
      if (event.button) return;
      canvas.setPointerCapture(event.pointerId);
      pointers.set(event.pointerId, [event.offsetX, event.offsetY]);
    };
    canvas.onlostpointercapture = (event) => pointers.delete(event.pointerId);
    canvas.onpointermove = (event) => {
      const before = pointers.get(event.pointerId), now = [event.offsetX, event.offsetY];
      if (!before) return;
      pointers.set(event.pointerId, now);
      const other = [...pointers.values()].find((place) => place !== now);
      const apart = ([x, y]) => Math.max(1, Math.hypot(x - other[0], y - other[1]));
      if (other) this.zoom(apart(now) / apart(before), ...other);
      else this.pan(before[0] - now[0], before[1] - now[1]);
    };
  }

  get width() { return this.canvas.clientWidth; }
  get height() { return this.canvas.clientHeight; }

  // The visible part, as [x, y, width, height].
  get box() {
    const width = this.width / this.scale, height = this.height / this.scale;
    return [this.x - width / 2, this.y - height / 2, width, height];
  }

  fitting([, , width, height]) { return Math.min(this.width / width, this.height / height); }

  allowed(scale) {
    const whole = this.fitting(this.bounds);
    return Math.min(Math.max(scale, Math.min(whole / 2, 1)), Math.max(whole, Camera.MOST_ENLARGED));
  }

  goTo(x, y, scale = this.scale) {
    const [left, top, width, height] = this.bounds;
    this.x = Math.min(Math.max(x, left), left + width);
    this.y = Math.min(Math.max(y, top), top + height);
    this.scale = this.allowed(scale);
    this.onChange();
  }

  centre([x, y, width, height], scale) { this.goTo(x + width / 2, y + height / 2, scale); }
  fit() { this.centre(this.bounds, this.fitting(this.bounds)); }
  pan(right, down) { this.goTo(this.x + right / this.scale, this.y + down / this.scale); }

  // The point of the slide under (left, top) stays there.
  zoom(factor, left = this.width / 2, top = this.height / 2) {
    const scale = this.allowed(this.scale * factor), shift = 1 / this.scale - 1 / scale;
    this.goTo(this.x + (left - this.width / 2) * shift, this.y + (top - this.height / 2) * shift, scale);
  }
}
