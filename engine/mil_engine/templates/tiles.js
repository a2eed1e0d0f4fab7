// The slide's tiles from the service: the nearest to the centre first, and none that has left the view.
class Tiles {
  static AT_ONCE = 4;
  static KEPT = 800;
  static RETRY_MS = 5000;

  constructor(url, contentHash, tiling) {
    Object.assign(this, { url, contentHash, ...tiling, known: new Map(), wanted: [], loading: 0, onLoad: null });
  }

  covering(zoom, [x, y, width, height]) {
    const span = this.tile_px * 2 ** zoom, found = [];
    for (let row = Math.max(0, Math.floor(y / span)); row * span < Math.min(y + height, this.height); row++) {
      for (let column = Math.max(0, Math.floor(x / span)); column * span < Math.min(x + width, this.width); column++) {
        const away = Math.hypot((column + 0.5) * span - x - width / 2, (row + 0.5) * span - y - height / 2);
        found.push({ name: `${zoom}/${column}_${row}.jpg`, x: column * span, y: row * span, span, step: 2 ** zoom, away });
      }
    }
    return found;
  }

  // What to draw for this view, the coarsest first, each as {image, box} or {failure, box}. Asks for what is missing.
  visible(box, scale) {
    const ideal = Math.max(0, Math.floor(0.3 - Math.log2(scale)));
    const zooms = this.zooms.filter((zoom) => zoom >= ideal), layers = [];
    if (!zooms.length && ideal - this.zooms.at(-1) < 2) zooms.push(this.zooms.at(-1));
    this.wanted = [];
    for (const zoom of zooms.reverse()) {
      const isFinest = zoom === zooms.at(-1);
      for (const tile of this.covering(zoom, box)) {
        const known = this.known.get(tile.name);
        if (isFinest && (!known || known.retryAt < Date.now())) this.wanted.push(tile);
        if (known?.image) {
          this.known.delete(tile.name);
          this.known.set(tile.name, known);
          layers.push({ image: known.image, box: [tile.x, tile.y, known.image.width * tile.step, known.image.height * tile.step] });
        } else if (isFinest && known?.failure) layers.push({ failure: known.failure, box: [tile.x, tile.y, tile.span, tile.span] });
      }
    }
    this.wanted.sort((one, other) => other.away - one.away);
    this.fetchWanted();
    return layers;
  }

  async fetchOne(name) {
    try {
      const blob = await (await request(`${this.url}/tiles/${name}?content_hash=${this.contentHash}`)).blob();
      return { image: await createImageBitmap(blob) };
    } catch (error) {
      setTimeout(this.onLoad, Tiles.RETRY_MS + 50);
      return { failure: error.message, retryAt: Date.now() + Tiles.RETRY_MS };
    }
  }

  fetchWanted() {
    while (this.loading < Tiles.AT_ONCE && this.wanted.length) {
      const { name } = this.wanted.pop();
      this.loading++;
      this.known.set(name, { failure: this.known.get(name)?.failure });
      this.fetchOne(name).then((outcome) => {
        this.loading--;
        this.known.set(name, outcome);
        for (const [oldest, { image }] of this.known) {
          if (this.known.size <= Tiles.KEPT) break;
          image?.close();
          this.known.delete(oldest);
        }
        this.fetchWanted();
        this.onLoad();
      });
    }
  }
}
