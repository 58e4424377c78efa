// Memory over the step: two stepped curves and two levels, with hover and zoom.

const CURVES = [["unswapped", "without mtflms"], ["planned", "as planned"]];
const LEVELS = [["budget", "budget"], ["measured", "measured peak"]];
const NARROWEST_VIEW = 0.002;
const LABEL_HEIGHT = 14;

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// The last point at or before `share`, whose level holds until the next one.
function pointAt(curve, share) {
  let [low, high] = [0, curve.length - 1];
  while (low < high) {
    const middle = (low + high + 1) >> 1;
    if (curve[middle][0] <= share) low = middle;
    else high = middle - 1;
  }
  return low;
}

function ticks(from, to, most) {
  const magnitude = 10 ** Math.floor(Math.log10((to - from) / most));
  const step = [1, 2, 5, 10].find((factor) => (factor * magnitude * most) >= to - from - 1e-9) * magnitude;
  const values = [];
  for (let i = Math.ceil(from / step - 1e-9); i * step <= to + 1e-9; i++) values.push(+(i * step).toFixed(6));
  return values;
}

class Chart {
  constructor(figure, data) {
    this.data = data;
    this.curves = CURVES.filter(([key]) => data[key].length);
    this.levels = LEVELS.filter(([key]) => data[key] !== null);
    this.plot = figure.querySelector(".plot");
    this.reset = figure.querySelector(".zoom button");
    this.svg = shape("svg", {});
    this.cursor = element("div", "cursor");
    this.tooltip = element("div", "tooltip");
    this.plot.append(this.svg, this.cursor, this.tooltip);
    this.dragStart = null;
    this.view(0, 1);
    this.listen();
  }

  x(share) {
    return this.left + ((share - this.from) / (this.to - this.from)) * (this.right - this.left);
  }

  y(bytes) {
    return this.bottom - (bytes / this.mostBytes) * (this.bottom - 14);
  }

  shareAt(event) {
    const part = (event.clientX - this.plot.getBoundingClientRect().left - this.left) / (this.right - this.left);
    return this.from + Math.max(0, Math.min(1, part)) * (this.to - this.from);
  }

  view(from, to) {
    const width = Math.max(NARROWEST_VIEW, Math.min(1, to - from));
    this.from = Math.max(0, Math.min(1 - width, (from + to - width) / 2));
    this.to = this.from + width;
    this.reset.disabled = width === 1;
    this.hover(null);
    this.draw();
  }

  zoom(factor, centre = (this.from + this.to) / 2) {
    this.view(centre - (centre - this.from) * factor, centre + (this.to - centre) * factor);
  }

  draw() {
    const width = this.plot.clientWidth;
    this.left = 60;
    this.right = Math.max(this.left + 50, width - (width > 600 && this.levels.length ? 144 : 18));
    this.bottom = this.plot.clientHeight - 40;
    const visible = this.curves.map(([key]) => {
      const curve = this.data[key];
      return [key, curve.slice(this.from ? pointAt(curve, this.from) : 0, pointAt(curve, this.to) + 1)];
    });
    const peak = Math.max(1, ...visible.flatMap(([, points]) => points.map(([, bytes]) => bytes)));
    // A budget far above the step would flatten the curves, so it is only named, at the top.
    const near = this.levels.map(([key]) => this.data[key]).filter((bytes) => bytes <= 4 * peak);
    this.mostBytes = 1.04 * Math.max(peak, ...near);
    this.svg.replaceChildren(
      ...this.axes(),
      ...visible.flatMap(([key, points]) => this.curve(key, points)),
      ...this.levelLines(width > 600),
    );
  }

  *axes() {
    const [unit, scale] = sizeUnit(this.mostBytes);
    for (const amount of ticks(0, this.mostBytes / scale, 7)) {
      const y = Math.round(this.y(amount * scale)) + 0.5;
      yield shape("path", { class: "grid", d: `M${this.left} ${y}H${this.right}` });
      yield shape("text", { x: this.left - 8, y: y + 4, "text-anchor": "end" }, amount ? `${amount} ${unit}` : "0");
    }
    for (const percent of ticks(this.from * 100, this.to * 100, Math.max(2, (this.right - this.left) / 80))) {
      yield shape("text", { x: this.x(percent / 100), y: this.bottom + 17, "text-anchor": "middle" }, `${percent}%`);
    }
    const middle = (this.left + this.right) / 2;
    yield shape("text", { x: middle, y: this.bottom + 36, "text-anchor": "middle" }, "share of the step that is done");
  }

  curve(key, points) {
    const steps = points.map(([share, bytes]) => `H${Math.max(this.left, this.x(share)).toFixed(1)}V${this.y(bytes).toFixed(1)}`);
    const line = `M${this.left} ${this.y(points[0][1])}${steps.join("")}H${this.right}`;
    return [
      shape("path", { class: `area ${key}`, d: `${line}V${this.bottom}H${this.left}z` }),
      shape("path", { class: `curve ${key}`, d: line }),
    ];
  }

  *levelLines(labelled) {
    let lastLabel = -Infinity;
    for (const [key] of [...this.levels].sort(([a], [b]) => this.data[b] - this.data[a])) {
      const bytes = this.data[key];
      const y = this.y(Math.min(bytes, this.mostBytes));
      const above = bytes > this.mostBytes;
      if (!above) yield shape("path", { class: `level ${key}`, d: `M${this.left} ${y}H${this.right}` });
      lastLabel = Math.max(y + 2, lastLabel + LABEL_HEIGHT);
      const label = `${key} ${formatSize(bytes)}${above ? " \u2191" : ""}`;
      if (labelled) yield shape("text", { class: `label ${key}`, x: this.right + 8, y: lastLabel }, label);
    }
  }

  hover(share) {
    this.cursor.hidden = this.tooltip.hidden = share === null;
    if (share === null) return;
    const [x, anchor] = [this.x(share), this.x(this.dragStart ?? share)];
    Object.assign(this.cursor.style, { left: `${Math.min(x, anchor)}px`, width: `${Math.abs(x - anchor)}px` });
    const row = (key, name, bytes) => element("div", "", element("i", `key ${key}`), name, element("b", "", formatSize(bytes)));
    this.tooltip.replaceChildren(
      element("div", "quiet", `${(share * 100).toFixed(this.to - this.from < 0.1 ? 2 : 1)}% of the step`),
      ...this.curves.map(([key, name]) => row(key, name, this.data[key][pointAt(this.data[key], share)][1])),
      ...this.levels.map(([key, name]) => row(key, name, this.data[key])),
    );
    const width = this.tooltip.offsetWidth;
    this.tooltip.style.left = `${Math.max(0, x + 14 + width > this.right ? x - 14 - width : x + 14)}px`;
  }

  listen() {
    const on = (name, handler) => this.plot.addEventListener(name, handler, { passive: false });
    on("pointermove", (event) => this.hover(this.shareAt(event)));
    on("pointerleave", () => this.hover(null));
    on("pointercancel", () => (this.dragStart = null));
    on("pointerdown", (event) => {
      if (event.button) return;
      this.dragStart = this.shareAt(event);
      this.plot.setPointerCapture(event.pointerId);
    });
    on("pointerup", (event) => {
      const end = this.shareAt(event);
      const start = this.dragStart ?? end;
      this.dragStart = null;
      if (Math.abs(this.x(end) - this.x(start)) > 4) this.view(Math.min(start, end), Math.max(start, end));
    });
    on("dblclick", () => this.view(0, 1));
    on("wheel", (event) => {
      if (!event.ctrlKey && !event.metaKey) return; // A plain wheel scrolls the page.
      event.preventDefault();
      this.zoom(event.deltaY > 0 ? 1.25 : 0.8, this.shareAt(event));
    });
    on("keydown", (event) => {
      const pan = (part) => this.view(this.from + part * (this.to - this.from), this.to + part * (this.to - this.from));
      const action = {
        "+": () => this.zoom(0.5),
        "=": () => this.zoom(0.5),
        "-": () => this.zoom(2),
        ArrowLeft: () => pan(-0.25),
        ArrowRight: () => pan(0.25),
        Escape: () => this.view(0, 1),
      }[event.key];
      if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
      event.preventDefault();
      action();
    });
    this.reset.addEventListener("click", () => this.view(0, 1));
    new ResizeObserver(() => this.draw()).observe(this.plot);
  }
}

const charts = embedded("charts");
for (const figure of document.querySelectorAll(".chart")) new Chart(figure, charts[figure.dataset.card]);
