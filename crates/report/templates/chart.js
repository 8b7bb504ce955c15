// What both charts share. Names reach the page only as text, through `showTip` and `Chart.text`.

const byId = (id) => document.getElementById(id);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"].map((name, power) => ({ name, size: 1024 ** power }));
const TIME_UNITS = ["ns", "µs", "ms", "s"].map((name, power) => ({ name, size: 1000 ** (power - 3) }));

const unitFor = (value, units) => units.findLast(({ size }) => size <= value) ?? units[0];

function format(value, units, digits = 4) {
  const { name, size } = unitFor(value, units);
  return value ? `${Number((value / size).toPrecision(digits))} ${name}` : "0";
}

/** About `count` round values from `low` to `high`, each with its label. */
function ticks(low, high, count, units) {
  const { name, size } = unitFor(high, units);
  const rough = (high - low) / size / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.8);
  const decimals = clamp(-Math.floor(Math.log10(step)), 0, 12);
  const first = Math.ceil(low / size / step);
  return Array.from({ length: Math.floor(high / size / step) - first + 1 }, (_, index) => {
    const number = (first + index) * step;
    return { value: number * size, label: number ? `${number.toFixed(decimals)} ${name}` : "0" };
  });
}

function showTip(event, lines) {
  const tip = byId("tip");
  tip.hidden = !lines;
  if (!lines) return;
  tip.replaceChildren(...lines.map((textContent) => Object.assign(document.createElement("div"), { textContent })));
  // Measured at the left edge, where the window does not squeeze it.
  tip.style.left = 0;
  tip.style.left = `${clamp(event.clientX + 14, 0, document.documentElement.clientWidth - tip.offsetWidth - 4)}px`;
  tip.style.top = `${Math.max(event.clientY - tip.offsetHeight - 10, 0)}px`;
}

/** A canvas that is drawn in CSS pixels and in the style sheet's colours. A subclass has `draw` and `describe`. */
class Chart {
  constructor(canvas) {
    this.canvas = canvas;
    this.pen = canvas.getContext("2d");
    this.style = getComputedStyle(canvas);
    new ResizeObserver(() => this.redraw()).observe(canvas);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.redraw());
    canvas.addEventListener("pointermove", (event) => showTip(event, this.describe(event.offsetX, event.offsetY)));
    canvas.addEventListener("pointerleave", (event) => showTip(event, null));
  }

  redraw() {
    [this.width, this.height] = [this.canvas.clientWidth, this.canvas.clientHeight];
    this.color = null;
    this.canvas.width = this.width * devicePixelRatio;
    this.canvas.height = this.height * devicePixelRatio;
    this.pen.scale(devicePixelRatio, devicePixelRatio);
    this.pen.font = `11px ${this.style.fontFamily}`;
    this.pen.textBaseline = "middle";
    this.draw();
  }

  use(color) {
    if (color === this.color) return;
    this.color = color;
    this.pen.fillStyle = this.pen.strokeStyle = this.style.getPropertyValue(`--${color}`);
  }

  text(text, x, y, align, color = "muted") {
    this.use(color);
    this.pen.textAlign = align;
    this.pen.fillText(text, x, y);
  }

  line(points, color, { width = 1, dashes = [] } = {}) {
    this.use(color);
    this.pen.lineWidth = width;
    this.pen.setLineDash(dashes);
    this.pen.beginPath();
    points.forEach(([x, y]) => this.pen.lineTo(x, y));
    this.pen.stroke();
  }
}

