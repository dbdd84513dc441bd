// Draws each `.chart` from the data that web/charts.py put on it, in the stylesheet's colours.

// More bars than this would be a pixel or two wide and slow to draw, so areas are drawn instead.
const MOST_BARS = 300;
const SYMBOLS = { Cut: "triangle-down", Compaction: "diamond", Failed: "x", Retry: "circle", Fallback: "square" };

// The style of a trace that is invisible, and is there only to add a line to the hover label.
const UNSEEN = { mode: "markers", marker: { color: "rgba(0,0,0,0)" } };

const loaded = new Promise((onload, onerror) => {
  const script = document.createElement("script");
  document.head.append(Object.assign(script, { src: "/static/plotly.min.js", onload, onerror }));
});

const colour = (name) =>
  getComputedStyle(document.documentElement).getPropertyValue(`--${name.toLowerCase().replace("-", "")}`);

// Returns Plotly's traces for a chart, and the highest value that is drawn.
function traces({ names: x, bars, notes, unit, window, marks = [] }) {
  const tops = x.map((_, at) => bars.reduce((sum, [, values]) => sum + values[at], 0));
  const highest = tops.concat(window ?? []).reduce((a, b) => Math.max(a, b), 0);
  // Plotly would round the nearest binary fraction, and so write $2.025 as $2.02.
  const places = highest < 1 ? 4 : 2;
  const dollars = new Intl.NumberFormat("en-US", { minimumFractionDigits: places, maximumFractionDigits: places });
  const hovertemplate = unit ? "$%{customdata}" : "%{y:,}";
  const drawn = bars.map(([name, y]) => ({
    ...{ name, x, y, hovertemplate },
    ...(unit && { customdata: y.map(dollars.format) }),
    ...(x.length > MOST_BARS
      ? { stackgroup: "all", line: { width: 0, shape: "hvh", color: colour(name) }, fillcolor: colour(name) }
      : { type: "bar", marker: { color: colour(name) } }),
  }));
  if (window) drawn.push({ name: "Window", x, y: window, ...UNSEEN, hovertemplate });
  // A bar's marks are drawn one above another.
  const marksOnBar = x.map(() => 0);
  for (const [name, places] of marks) {
    for (const at of places) marksOnBar[at] += 1;
    drawn.push({
      name,
      x: places.map((at) => x[at]),
      y: places.map((at) => tops[at] + highest * 0.055 * marksOnBar[at]),
      mode: "markers",
      marker: { symbol: SYMBOLS[name], size: 9, color: colour(name) },
      cliponaxis: false,
      hoverinfo: "skip",
    });
  }
  const noted = notes.flatMap((note, at) => (note ? [at] : []));
  drawn.unshift({
    x: noted.map((at) => x[at]),
    y: noted.map(() => 0),
    text: noted.map((at) => notes[at]),
    ...UNSEEN,
    hovertemplate: "%{text}<extra></extra>",
  });
  return [drawn, highest];
}

// A dotted line across each stretch of calls that had the same window.
function windowLines(window) {
  const line = { color: colour("faint"), width: 1.5, dash: "dot" };
  const lines = [];
  window.forEach((y, at) => {
    if (y && y !== window[at - 1]) lines.push({ type: "line", line, x0: at - 0.5, y0: y, y1: y });
    if (y) lines.at(-1).x1 = at + 0.5;
  });
  return lines;
}

// A band behind the bar of the call that the address names, as in "#call-7".
function chosenBand({ links }) {
  const at = Number(location.hash.match(/^#call-(\d+)$/)?.[1]) - 1;
  if (!links || !(at in links)) return [];
  const look = { type: "rect", layer: "below", fillcolor: colour("accent"), opacity: 0.2, line: { width: 0 } };
  return [{ ...look, x0: at - 0.5, x1: at + 0.5, yref: "paper", y0: 0, y1: 1 }];
}

// A click anywhere above or on a bar follows its link.
function followLink(element, { points }) {
  const { names, links } = JSON.parse(element.dataset.chart);
  const address = links[names.indexOf(points[0].x)];
  if (address) location.assign(address);
}

async function draw(element) {
  const chart = JSON.parse(element.dataset.chart);
  const [data, highest] = traces(chart);
  const count = chart.names.length;
  const room = element.clientWidth / (36 + 7 * chart.ticks.at(-1).length);
  const stride = Math.ceil(count / Math.max(room, 2));
  const every = (values) => values.filter((_, at) => at % stride === 0);
  const font = { family: getComputedStyle(element).fontFamily, size: 12, color: colour("faint") };
  const axis = { fixedrange: true, zeroline: false, automargin: true };
  const layout = {
    font,
    width: element.clientWidth,
    height: element.clientHeight,
    margin: { l: 8, r: 8, t: 8, b: 8, pad: 6 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    showlegend: false,
    shapes: [...windowLines(chart.window ?? []), ...chosenBand(chart)],
    barmode: "stack",
    bargap: count < 8 ? 0.6 : 0.25,
    dragmode: false,
    hovermode: "x unified",
    hoverdistance: 1,
    hoverlabel: { bgcolor: colour("panel"), bordercolor: colour("line"), font: { ...font, color: colour("text") } },
    xaxis: {
      ...axis,
      type: "category",
      categoryorder: "array",
      categoryarray: chart.names,
      range: [-0.5, count - 0.5],
      tickvals: every(chart.names),
      ticktext: every(chart.ticks),
      unifiedhovertitle: { text: "<b>%{x}</b>" },
      tickangle: 0,
      showgrid: false,
      showspikes: false,
    },
    yaxis: {
      ...axis,
      range: [0, (highest || 1) * (chart.marks?.length ? 1.16 : 1.05)],
      nticks: 6,
      gridcolor: colour("grid"),
      tickprefix: chart.unit,
      tickformat: chart.unit && highest < 1000 ? (highest < 0.1 || highest >= 5 ? "~f" : ".2f") : "~s",
      dtick: !chart.unit && highest < 5 ? 1 : undefined,
    },
  };
  await Plotly.react(element, data, layout, { displayModeBar: false });
  if (chart.links) {
    element.removeAllListeners("plotly_click");
    element.on("plotly_click", (event) => followLink(element, event));
  }
}

export async function drawAll() {
  await loaded;
  await Promise.all([...document.querySelectorAll(".chart")].map(draw));
}

let width = innerWidth;
addEventListener("resize", () => {
  if (innerWidth === width) return; // A chart's height does not depend on the window's.
  width = innerWidth;
  drawAll();
});
addEventListener("hashchange", drawAll);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);
