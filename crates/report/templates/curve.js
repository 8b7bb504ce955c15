// Time added to the step, against the budget.

const PLOT = { left: 52, right: 24, top: 16, bottom: 24 };
const PERCENT = [{ name: "%", size: 1 }];
const added = (percent) => `+${percent.toFixed(1)}%`;

class CurveChart extends Chart {
  constructor(canvas, { floor, unmanaged_peak, curve }) {
    super(canvas);
    this.floor = floor;
    this.mostBytes = Math.max(unmanaged_peak * 1.02, 1);
    this.points = curve.filter(({ budget }) => budget <= unmanaged_peak);
    // Near the floor time can rise a hundredfold, which would flatten the rest.
    const times = this.points.map(({ planned, bound }) => planned ?? bound).sort((a, b) => a - b);
    const chosen = this.points.find(({ is_chosen }) => is_chosen)?.planned ?? 0;
    const typical = Math.max(times[Math.floor(times.length * 0.7)], chosen, 5);
    this.mostPercent = 1.08 * clamp(times.at(-1), 1, 5 * typical);
  }

  xAt(bytes) {
    return PLOT.left + (bytes / this.mostBytes) * (this.width - PLOT.left - PLOT.right);
  }

  yAt(percent) {
    return PLOT.top + (1 - percent / this.mostPercent) * (this.height - PLOT.top - PLOT.bottom);
  }

  draw() {
    for (const { value, label } of ticks(0, this.mostPercent, 5, PERCENT)) {
      const y = Math.round(this.yAt(value)) + 0.5;
      this.line([[PLOT.left, y], [this.width - PLOT.right, y]], "rule");
      this.text(value ? `+${label.replace(" ", "")}` : label, PLOT.left - 8, y, "right");
    }
    for (const { value, label } of ticks(0, this.mostBytes, this.width / 100, BYTE_UNITS)) {
      this.text(label, this.xAt(value), this.yAt(0) + 15, "center");
    }
    const x = Math.round(this.xAt(this.floor)) + 0.5;
    this.line([[x, PLOT.top], [x, this.yAt(0)]], "floor", { dashes: [5, 4] });
    this.text("floor", x, PLOT.top - 8, "center");

    const planned = this.points.filter((point) => point.planned !== null);
    const path = (points, key) => points.map((point) => [this.xAt(point.budget), this.yAt(point[key])]);
    this.line(path(planned, "planned"), "planned", { width: 2 });
    this.line(path(this.points, "bound"), "bound", { width: 1.5, dashes: [5, 4] });
    planned.forEach((point) => this.drawPoint(point));
  }

  drawPoint({ budget, planned, is_chosen }) {
    const [x, y] = [this.xAt(budget), this.yAt(planned)];
    this.use("planned");
    this.pen.beginPath();
    this.pen.arc(x, y, is_chosen ? 6 : 3, 0, 2 * Math.PI);
    this.pen.fill();
    if (!is_chosen) return;
    const side = x < this.width * 0.7 ? 1 : -1;
    this.text(`this plan, ${added(planned)}`, x + 9 * side, y - 12, side > 0 ? "left" : "right", "ink");
  }

  describe(x) {
    const distance = ({ budget }) => Math.abs(this.xAt(budget) - x);
    const { budget, planned, bound } = this.points.reduce((a, b) => (distance(b) < distance(a) ? b : a));
    return [format(budget, BYTE_UNITS), planned === null ? "no plan" : `planned ${added(planned)}`, `lower bound ${added(bound)}`];
  }
}

