// Polls /state and /metrics, and draws them. The server's text only ever goes into textContent.

const POLL_MS = 500;
const CHART_MS = 45_000;
const PALETTE = ["#60a5fa", "#2dd4bf", "#c084fc", "#fb923c", "#f472b6", "#a3e635"];

const TONES = {
  good: ["ready", "in_use", "connected", "taking_writes", "master_changed", "hold_ended", "replica_in_use", "sentinel_back"],
  bad: ["down", "unreachable", "lost", "offline", "sentinel_lost", "master_restarted"],
};
const REPLICA_STATES = { foreign: "not following the master", lagging: "too far behind" };
const EVENTS = {
  master_changed: (e) => `The master is now ${e.to}`,
  master_restarted: (e) => `The master ${e.address} restarted`,
  hold_began: () => "A failover began: writes are paused",
  hold_ended: () => "Writes resumed",
  replica_in_use: (e) => `Replica ${e.address} serves reads`,
  replica_out_of_use: (e) => `Replica ${e.address} is excluded: ${REPLICA_STATES[e.reason] ?? formatName(e.reason)}`,
  sentinel_lost: (e) => `Sentinel ${e.address} is lost`,
  sentinel_back: (e) => `Sentinel ${e.address} reconnected`,
  lagged: (e) => `${e.missed} events were missed`,
};

const byId = (id) => document.getElementById(id);
const formatName = (name) => name.replaceAll("_", " ");
const formatNumber = (value) => Math.round(value).toLocaleString("en");
const formatMilliseconds = (value) => (value === null ? "unknown" : `${value.toFixed(value < 10 ? 1 : 0)} ms`);
const getTone = (state) => Object.keys(TONES).find((name) => TONES[name].includes(state)) ?? "warn";

const colours = new Map();
function getColour(node) {
  if (!colours.has(node)) colours.set(node, PALETTE[colours.size % PALETTE.length]);
  return colours.get(node);
}

function setBadge(badge, state) {
  badge.textContent = formatName(state);
  badge.dataset.tone = getTone(state);
}

// Rates

/** Each is { time, read, write }, the last two mapping a node to its calls per second. */
let samples = [];
let lastTotals = null;

function parseTotals(metrics) {
  const totals = { time: Date.now(), read: new Map(), write: new Map() };
  for (const [, labels, count] of metrics.matchAll(/^redis_sentinel_calls_total\{(.*)\} (\d+)$/gm)) {
    const label = (name) => labels.match(`${name}="([^"]*)"`)[1];
    const nodes = totals[label("access")];
    nodes.set(label("node"), (nodes.get(label("node")) ?? 0) + Number(count));
  }
  return totals;
}

function addSample(totals) {
  if (lastTotals) {
    const seconds = (totals.time - lastTotals.time) / 1000;
    const rates = (access) => new Map([...totals[access]].map(([node, total]) =>
      [node, Math.max(0, total - (lastTotals[access].get(node) ?? 0)) / seconds]));
    samples = samples.filter(({ time }) => totals.time - time <= CHART_MS);
    samples.push({ time: totals.time, read: rates("read"), write: rates("write") });
  }
  lastTotals = totals;
}

let lastCacheTotals = null;

/** The hit rate is that of the reads since the last poll. */
function drawCache(metrics) {
  const [hits, misses, bytes] = ["hits_total", "misses_total", "bytes"].map((name) =>
    Number(metrics.match(new RegExp(`^redis_sentinel_cache_${name}\\S* (\\S+)$`, "m"))?.[1]));
  if (Number.isNaN(hits)) return;
  const [newHits, newMisses] = [hits - (lastCacheTotals?.hits ?? 0), misses - (lastCacheTotals?.misses ?? 0)];
  lastCacheTotals = { hits, misses };
  byId("hit_rate").textContent = newHits + newMisses > 0 ? `${formatNumber((100 * newHits) / (newHits + newMisses))}%` : "–";
  byId("cache").textContent = `${formatNumber(hits)} hits, ${(bytes / 2 ** 20).toFixed(1)} MiB`;
}

/** Stacked, so that equal shares do not hide each other and the top edge is the total. */
function drawChart(access, events) {
  const canvas = byId(access);
  const context = canvas.getContext("2d");
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  context.scale(devicePixelRatio, devicePixelRatio);

  const [left, right, top, bottom] = [40, canvas.clientWidth, 14, canvas.clientHeight - 18];
  const peak = Math.max(10, ...samples.map((sample) => [...sample[access].values()].reduce((a, b) => a + b, 0)));
  const step = 10 ** Math.floor(Math.log10(peak)) / 5;
  const axisMax = Math.ceil(peak / step) * step;
  const x = (time) => right - ((lastTotals.time - time) / CHART_MS) * (right - left);
  const y = (rate) => bottom - (rate / axisMax) * (bottom - top);
  const drawText = (text, atX, atY, align, fill = "#93a0b6") => {
    Object.assign(context, { font: "11px system-ui, sans-serif", textAlign: align, fillStyle: fill });
    context.fillText(text, atX, atY);
  };

  for (const rate of [0, axisMax / 2, axisMax]) {
    drawText(formatNumber(rate), left - 8, y(rate) + 4, "right");
    context.fillStyle = "#283142";
    context.fillRect(left, y(rate), right - left, 1);
  }
  drawText(`${CHART_MS / 1000} s ago`, left, bottom + 15, "left");
  drawText("now", right, bottom + 15, "right");

  let lower = samples.map(() => 0);
  for (const node of [...lastTotals[access].keys()].sort()) {
    const upper = samples.map((sample, i) => lower[i] + (sample[access].get(node) ?? 0));
    context.beginPath();
    samples.forEach(({ time }, i) => context.lineTo(x(time), y(upper[i])));
    for (let i = samples.length - 1; i >= 0; i--) context.lineTo(x(samples[i].time), y(lower[i]));
    context.fillStyle = `${getColour(node)}b0`;
    context.fill();
    lower = upper;
  }

  for (const { event, unix_ms } of events) {
    if (event !== "master_changed" || x(unix_ms) < left) continue;
    drawText("new master", x(unix_ms) + 4, top - 5, "left", "#e6ebf4");
    context.fillRect(x(unix_ms), 0, 1, bottom);
  }
}

// Servers

function listDataNodes({ topology, health }) {
  const nodes = topology.replicas.map(({ address, state, lag_ms, round_trip_ms }) => (
    { address, role: "Replica", state, detail: `lag ${formatMilliseconds(lag_ms)} · round trip ${formatMilliseconds(round_trip_ms)}` }));
  if (topology.master) {
    const state = topology.holding_writes ? "writes_paused" : health.status === "down" ? "down" : "taking_writes";
    nodes.push({ address: topology.master, role: "Master", state, detail: "serves writes" });
  }
  return nodes;
}

function createCard(address) {
  const card = byId("server").content.firstElementChild.cloneNode(true);
  card.dataset.address = card.querySelector("code").textContent = address;
  for (const button of card.querySelectorAll("button")) {
    button.onclick = () => postAction(`/lab/${button.value}/${encodeURIComponent(address)}`);
  }
  return card;
}

/** Reuses the cards between polls, because replacing one during a click would drop the click. */
function drawServers(section, servers, lab) {
  servers.sort((a, b) => a.address.localeCompare(b.address));
  const known = new Map([...section.children].map((card) => [card.dataset.address, card]));
  const cards = servers.map(({ address }) => known.get(address) ?? createCard(address));
  if (cards.length !== known.size || cards.some((card) => !card.isConnected)) section.replaceChildren(...cards);

  servers.forEach(({ address, role, state, detail, reason }, i) => {
    const select = (selector) => cards[i].querySelector(selector);
    cards[i].classList.toggle("master", role === "Master");
    cards[i].title = reason ?? "";
    select(".role").textContent = role;
    select(".detail").textContent = detail ?? "";
    setBadge(select(".badge"), state);
    if (role !== "Sentinel") {
      const rate = (access) => formatNumber(samples.at(-1)?.[access].get(address) ?? 0);
      select(".rates").textContent = `${rate("read")} reads/s · ${rate("write")} writes/s`;
      cards[i].style.setProperty("--node", getColour(address));
    }
    const process = lab?.[address];
    select(".actions").hidden = !process;
    select(".process").textContent = process === "running" ? "" : process;
    select("[value=kill]").disabled = process === "killed";
    select("[value=freeze]").disabled = process !== "running";
    select("[value=restore]").disabled = process === "running";
  });
}

// Events, health and polling

let drawnEvents;
function drawEvents(events) {
  if (drawnEvents === JSON.stringify(events)) return;
  drawnEvents = JSON.stringify(events);
  byId("events").replaceChildren(...events.map((event) => {
    const [item, time] = ["li", "time"].map((tag) => document.createElement(tag));
    const clock = { hour: "2-digit", minute: "2-digit", second: "2-digit", fractionalSecondDigits: 3 };
    time.textContent = new Date(event.unix_ms).toLocaleTimeString("en-GB", clock);
    item.append(time, EVENTS[event.event]?.(event) ?? formatName(event.event));
    item.dataset.tone = getTone(event.event);
    return item;
  }));
}

function drawHealth({ status, reason = "" }) {
  setBadge(byId("health"), status);
  byId("reason").textContent = byId("reason").title = reason;
}

function draw(state) {
  const { health, counts, topology, events, lab } = state;
  drawHealth(health);
  for (const [name, count] of Object.entries(counts)) byId(name).textContent = formatNumber(count);
  for (const name of ["failed", "lost", "failed_reads"]) {
    byId(name).dataset.tone = counts[name] === 0 ? "good" : name === "lost" ? "bad" : "warn";
  }
  byId("controls").hidden = !lab;
  const isPartitioned = Object.values(lab ?? {}).includes("isolated");
  byId("partition-master").disabled = isPartitioned;
  byId("heal").disabled = !isPartitioned;
  drawServers(byId("nodes"), listDataNodes(state), lab);
  drawServers(byId("sentinels"), topology.sentinels.map((it) => ({ ...it, role: "Sentinel" })), lab);
  drawChart("write", events);
  drawChart("read", events);
  drawEvents(events);
}

async function sendRequest(path, method = "GET") {
  const response = await fetch(path, { method });
  if (!response.ok) throw new Error(await response.text());
  return response;
}

async function postAction(path) {
  const message = await sendRequest(path, "POST").then(() => "", (error) => `Action failed: ${error.message}`);
  Object.assign(byId("notice"), { textContent: message, hidden: !message });
}

async function poll() {
  try {
    const [state, metrics] = await Promise.all([
      sendRequest("/state").then((response) => response.json()),
      sendRequest("/metrics").then((response) => response.text()),
    ]);
    addSample(parseTotals(metrics));
    draw(state);
    drawCache(metrics);
  } catch (error) {
    drawHealth({ status: "offline", reason: `The demo is unreachable: ${error.message}` });
  }
  setTimeout(poll, POLL_MS);
}

for (const button of byId("controls").children) button.onclick = () => postAction(`/lab/${button.id}`);
poll();
