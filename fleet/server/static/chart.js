// Line charts, drawn by uPlot. A line is { label, colour, dashed, points: [[x, y, lowest, highest], ...] }.
// A point may go on with the x of its highest value, and how many of its values were not finite.

import { h, plain, render } from "./dom.js";
import { clock, number, size } from "./format.js";

const dark = matchMedia("(prefers-color-scheme: dark)");
const css = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();

const POWERS_OF_TWO = Array.from({ length: 50 }, (_, power) => 2 ** power);

export const COLOURS = 8;
const colour = ({ colour }) => (colour === null ? "--line-rest" : `--line-${colour % COLOURS}`);
export const swatch = (line) =>
  h(line.dashed ? "span.swatch.dashed" : "span.swatch", { style: `color: var(${colour(line)});` });

export class Chart {
  #head = h("figcaption");
  #area = h("div.plot", { role: "img" });
  #key = h("div.key");
  #tip = h("div.tip", { hidden: true });
  #resizing = new ResizeObserver(() => this.#plot?.setSize(this.#size()));
  #recolour = () => this.#plot?.redraw(true, true);
  #plot;
  #shape;
  #lines;
  #zoomed = false;
  #nearest = null;
  element = h("figure.card.chart", this.#head, this.#area, this.#key);

  constructor() {
    this.#resizing.observe(this.#area);
    dark.addEventListener("change", this.#recolour);
  }

  draw({ title, latest, caution, axis, log = false, time = false, format = number, keyed = true, ...rest }) {
    const lines = rest.smoothing ? rest.lines.map((line) => smoothed(line, rest.smoothing, keyed)) : rest.lines;
    render(this.#head, h("h3", title), h("span.latest", latest));
    const entries = new Map(keyed && lines.length > 1 ? lines.map((line) => [line.label, line]) : []);
    render(
      this.#key,
      [...entries.values()].slice(-COLOURS).map((line) => h("span", swatch(line), line.label)),
      caution && h("span.bad-text", caution),
      h("span.axis", axis),
    );
    this.#area.ariaLabel = plain(`${title} by ${axis}`);
    this.#lines = lines;
    const { data, banded } = aligned(lines, log);
    const shape = JSON.stringify([log, time, banded, lines.map((line) => [line.colour, line.dashed])]);
    if (shape !== this.#shape) {
      this.#plot?.destroy();
      [this.#shape, this.#zoomed, this.#nearest] = [shape, false, null];
      this.#plot = new uPlot(
        this.#options({ log, time, format: log ? (power) => format(rounded(10 ** power)) : format, banded }),
        data,
        this.#area,
      );
      this.#plot.over.append(this.#tip);
      this.#plot.over.addEventListener("dblclick", () => (this.#zoomed = false));
    } else {
      this.#plot.setData(data, !this.#zoomed);
      if (this.#zoomed) this.#plot.redraw();
    }
  }

  /** Bring one line forward, or with null, none. */
  highlight(place) {
    this.#plot?.setSeries(place === null ? null : place + 1, { focus: true });
  }

  destroy() {
    this.#resizing.disconnect();
    dark.removeEventListener("change", this.#recolour);
    this.#plot?.destroy();
    this.element.remove();
  }

  #size() {
    return { width: this.#area.clientWidth, height: this.#area.clientHeight };
  }

  #options({ log, time, format, banded }) {
    const lines = this.#lines;
    const axis = {
      stroke: () => css("--muted"),
      font: `11px ${css("--sans")}`,
      grid: { stroke: () => css("--grid"), width: 1 },
      ticks: { show: false },
    };
    const drawn = (line, place) => ({
      stroke: () => css(line.colour === null && this.#nearest === place + 1 ? "--text" : colour(line)),
      width: line.colour === null || line.dashed ? 1.25 : 2,
      dash: line.dashed ? [4 * devicePixelRatio, 3 * devicePixelRatio] : undefined,
      points: { show: () => this.#lines[place].points.length < 3, size: 5, fill: () => css(colour(line)) },
    });
    const edge = (shown) => ({ show: shown, width: 0, stroke: "transparent", points: { show: false } });
    const labels = (show) => (_, splits) => {
      const texts = splits.map((value) => show(value));
      return show === number && new Set(texts).size < texts.length ? splits.map(rounded).map(String) : texts;
    };
    const widest = (_, values) => 14 + 7 * Math.max(3, ...(values ?? []).map((text) => text.length));
    const bounds = (place) => [lines.length + 2 * place + 2, lines.length + 2 * place + 1];
    return {
      ...this.#size(),
      padding: [10, 26, 0, 0],
      legend: { show: false },
      focus: { alpha: 0.25 },
      cursor: { y: false, hover: { prox: 60 }, focus: { prox: Infinity }, points: { show: false } },
      scales: { x: { time }, y: log ? { range: logRange } : {} },
      axes: [
        { ...axis, size: 26, space: 70, values: labels(time ? shortClock : number) },
        {
          ...axis,
          size: widest,
          values: labels(format),
          ...(log ? { splits: logTicks } : format === size && { incrs: POWERS_OF_TWO }),
        },
      ],
      series: [{}, ...lines.map(drawn), ...banded.flatMap((shown) => [edge(shown), edge(shown)])],
      bands: lines.flatMap((line, place) =>
        banded[place] ? { series: bounds(place), fill: () => `${css(colour(line))}48` } : [],
      ),
      hooks: {
        draw: [(plot) => this.#markNotFinite(plot)],
        setSelect: [() => (this.#zoomed = true)],
        setSeries: [(plot, series) => this.#pointAt(plot, series, { time, format })],
        setCursor: [(plot) => this.#showTip(plot, { time, format })],
      },
    };
  }

  #markNotFinite(plot) {
    const { ctx, bbox } = plot;
    ctx.save();
    ctx.fillStyle = css("--bad");
    for (const [x, , , , , notFinite] of this.#lines.flatMap((line) => line.points)) {
      if (notFinite && plot.scales.x.min <= x && x <= plot.scales.x.max)
        ctx.fillRect(plot.valToPos(x, "x", true) - devicePixelRatio, bbox.top, 2 * devicePixelRatio, bbox.height / 12);
    }
    ctx.restore();
  }

  #pointAt(plot, series, units) {
    const count = this.#lines.length;
    if (series > count) return plot.setSeries(Math.ceil((series - count) / 2), { focus: true }); // A band's edge.
    this.#nearest = series;
    this.#showTip(plot, units);
  }

  #showTip(plot, { time, format }) {
    const { left, top, idxs } = plot.cursor;
    const at = idxs?.[this.#nearest];
    const value = this.#nearest && plot.data[this.#nearest][at];
    this.#tip.hidden = left < 0 || typeof value !== "number";
    if (this.#tip.hidden) return;
    const line = this.#lines[this.#nearest - 1];
    const [, , low, high, peak, notFinite, raw] = line.points.findLast(([x]) => rounded(x) === plot.data[0][at]) ?? [];
    render(
      this.#tip,
      swatch(line),
      line.label,
      h("strong", (low < high || raw !== undefined ? "≈ " : "") + format(value)),
      `at ${(time ? clock : number)(plot.data[0][at])}`,
      raw !== undefined && `; smoothed from ${format(raw)}`,
      raw === undefined &&
        low < high &&
        `; from ${number(low)} to ${number(high)}${peak === null ? "" : ` at ${number(peak)}`}`,
      notFinite > 0 && `; ${notFinite} not finite`,
    );
    const shift = (left / plot.over.clientWidth) * this.#tip.offsetWidth;
    this.#tip.style.transform = `translate(${left - shift}px, ${top - 36}px)`;
  }
}

/** Keeps a chart in `parent` for each drawing, by its title. Gives the function that draws them. */
export function gallery(parent, signal) {
  const charts = new Map();
  const draw = (drawings) => {
    const titles = drawings.map((drawing) => drawing.title);
    for (const [title, chart] of charts) if (!titles.includes(title) && charts.delete(title)) chart.destroy();
    for (const title of titles) if (!charts.has(title)) charts.set(title, new Chart());
    titles.forEach((title, place) => {
      const { element } = charts.get(title);
      if (parent.children[place] !== element) parent.insertBefore(element, parent.children[place] ?? null);
    });
    for (const drawing of drawings) charts.get(drawing.title).draw(drawing);
    return charts;
  };
  signal.addEventListener("abort", () => draw([]));
  return draw;
}

/** An exponential moving average, corrected so that it starts at the first value. A band may reach to the values. */
function smoothed(line, weight, banded) {
  let [sum, total] = [0, 0];
  const points = line.points.map((point) => {
    const [x, y, low, high, , notFinite] = point;
    if (typeof y !== "number") return point;
    [sum, total] = [weight * sum + y, weight * total + 1];
    const mean = sum / total;
    return [x, mean, banded ? Math.min(low, mean) : mean, banded ? Math.max(high, mean) : mean, null, notFinite, y];
  });
  return { ...line, points };
}

const rounded = (value) => Number(value.toPrecision(13));
const shortClock = (moment) => clock(moment).replace(/,? \d{4} (\d+:\d+):\d+$/, " $1");

function logRange(_plot, least, most) {
  const margin = most - least > 1e-9 ? (most - least) / 20 : 0.5;
  return least === null ? [null, null] : [least - margin, most + margin];
}

/** Round values between two powers of ten, as powers of ten. */
function logTicks(_plot, _axis, least, most) {
  const multiples = (from, to, step) =>
    Array.from(
      { length: Math.floor(to / step) - Math.ceil(from / step) + 1 },
      (_, n) => (Math.ceil(from / step) + n) * step,
    );
  if (most - least > 2.5) return multiples(least, most, Math.ceil((most - least) / 6));
  const [low, high] = [10 ** least, 10 ** most];
  const decade = 10 ** Math.floor(Math.log10(high - low));
  const values =
    most - least > 0.7
      ? multiples(least - 1, most, 1).flatMap((power) => [1, 2, 5].map((factor) => factor * 10 ** power))
      : multiples(low, high, high - low < 2.5 * decade ? decade / 2 : decade);
  return values.filter((value) => low <= value && value <= high).map(Math.log10);
}

/**
 * uPlot wants one rising x for all lines: then each line's y, then each one's lowest and highest. Its own log scale
 * never ends for values near 1e-24, nor its x axis for steps that differ in their last digits, so it meets neither.
 */
function aligned(lines, log) {
  const fits = (value) => typeof value === "number" && Math.abs(value) < 1e100 && (!log || value > 0);
  const xs = [...new Set(lines.flatMap((line) => line.points.map(([x]) => rounded(x))))].sort((a, b) => a - b);
  const places = new Map(xs.map((x, place) => [x, place]));
  // Null breaks a line, and undefined is passed over. Points may share an x, as batches share an epoch.
  const column = (line, part, merge) => {
    const values = Array(xs.length).fill(undefined);
    for (const point of line.points) {
      const [place, y] = [places.get(rounded(point[0])), log ? Math.log10(point[part]) : point[part]];
      values[place] = fits(point[part]) ? merge(values[place] ?? y, y) : null;
    }
    return values;
  };
  const bounds = lines.map((line) => [column(line, 2, Math.min), column(line, 3, Math.max)]);
  return {
    data: [xs, ...lines.map((line) => column(line, 1, (_, last) => last)), ...bounds.flat()],
    banded: bounds.map(([lows, highs]) => lows.some((low, place) => low !== null && low < highs[place])),
  };
}
