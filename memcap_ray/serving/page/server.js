// Asking the server, and telling the user what came of it.

const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((node) => [node.id, node]));
const { limits, tokenVariable: defaultVariable } = JSON.parse(ui.settings.textContent);
/** The page is about one bank, which its address names. */
const bankName = new URLSearchParams(location.search).get("bank") ?? "default";
const isDefault = bankName === "default";
const tokenVariable = isDefault ? defaultVariable : `${defaultVariable}_${bankName.replace(/[.-]/g, "_").toUpperCase()}`;
// The application may be under a route prefix, and the address may lack the slash after it.
const base = location.origin + location.pathname.replace(/\/?$/, "/");

const ANSWER_SECONDS = 180;
const LONGEST_LIST = 1000;
const NOTICE_SECONDS = 12;
const TOO_LARGE = `it is larger than ${limits.bytes / 2 ** 20} MiB`;
/** What a proxy means by these, since its own answers have no message of ours. */
const PLAIN_ERRORS = {
  413: "a proxy found the upload too large",
  500: "the server failed or is restarting",
  502: "a proxy cannot reach the server",
  503: "the server has too many requests waiting, or is still starting; try again shortly",
  504: "a proxy gave up waiting for the server",
};

class Failure extends Error {
  /** `status` is 0 when no whole answer came. */
  constructor(message, status = 0) {
    super(message);
    this.status = status;
    /** Whether trying again may help. If so, an edit may also have been made. */
    this.passing = status === 0 || status >= 500;
  }
}

function urlOf(path) {
  const url = new URL(base + path);
  if (!isDefault) url.searchParams.set("bank", bankName);
  return url.href;
}

async function api(path, { seconds = ANSWER_SECONDS, ...options } = {}) {
  const stop = new AbortController();
  const timer = setTimeout(() => stop.abort(), 1000 * seconds);
  const response = await fetch(urlOf(path), { ...options, signal: stop.signal }).catch(() => null);
  const body = await response?.json().catch(() => null);
  clearTimeout(timer);
  if (response?.ok && body) return body;
  if (stop.signal.aborted) throw new Failure(`the server did not answer in ${seconds} s`);
  if (!response) throw new Failure("the server cannot be reached");
  if (response.ok) throw new Failure("the server’s answer was cut off");
  const { status } = response;
  throw new Failure(body?.error ?? PLAIN_ERRORS[status] ?? `the server answered ${status}`, status);
}

/** A field whose value is a list is repeated, and one that is null is left out. */
function formOf(fields) {
  const form = new FormData();
  for (const [name, values] of Object.entries(fields)) {
    for (const value of [values].flat()) if (value != null) form.append(name, value);
  }
  return form;
}

const withQuery = (path, query) => `${path}?${new URLSearchParams(query)}`;
const recordPath = (source, id, rest = "") => withQuery(`v1/memory/examples/${encodeURIComponent(id)}${rest}`, { source });
const thumbnailUrl = (source, id) => urlOf(recordPath(source, id, "/thumbnail"));
const askCaption = (image, query) => api(withQuery("v1/caption", query), { method: "POST", body: formOf({ image }) });
const askRecords = (query) => api(withQuery("v1/memory/examples", query));

/** The bank's summary as it was last read: undefined before that, and null when the server has no bank. */
let memory;

async function readMemory() {
  try {
    memory = await api("v1/memory");
  } catch (error) {
    fill(ui.summary, `Memory: ${error.message}`);
    if (error.status !== 404) throw error;
    memory = null;
  }
  const facts = memory && [`version ${memory.version}`, counted(memory.images, "image"), counted(memory.corrections, "correction")];
  fill(ui.summary, memory ? `Memory: ${facts.join(" · ")}` : isDefault ? "No memory: the model answers alone" : "There is no such bank");
  return memory;
}

/** Offer the server's banks, if it has a choice. A server with no default bank leads to its first. */
async function offerBanks() {
  const names = (await api("v1/models")).data.map((one) => one.id);
  const open = (name, how) => location[how](`?${new URLSearchParams({ bank: name })}${location.hash}`);
  if (isDefault && !names.includes(bankName)) return open(names[0], "replace");
  fill(ui.banks, [...new Set([...names, bankName])].map((name) => el("option", { selected: name === bankName }, name)));
  ui.banks.hidden = ui.banks.length < 2;
  ui.banks.addEventListener("change", () => open(ui.banks.value, "assign"));
}

const notices = new Map();

/** Show a message at the foot of the window, in place of the last one on this topic. An error stays until dismissed. */
function notify(topic, message, { failed = false, retry = null } = {}) {
  notices.get(topic)?.remove();
  notices.delete(topic);
  if (!message) return;
  const dismiss = () => notices.get(topic) === notice && notify(topic, null);
  const notice = el(failed ? "div.notice.warning" : "div.notice", {},
    el("p.grow", { role: failed ? "alert" : "status" }, message),
    retry && button("Try again", retry),
    el("button.link", { type: "button", onclick: dismiss }, "Dismiss"));
  notices.set(topic, notice);
  ui.notices.append(notice);
  if (!failed) setTimeout(dismiss, 1000 * NOTICE_SECONDS);
}

const button = (label, onclick, attributes = {}) => el("button.button", { type: "button", onclick, ...attributes }, label);
const inQuotes = (text) => ["“", el("bdi", {}, text), "”"];

/** Previous and Next, for a list of which `count` items from `first` are on show. `turn` takes the new first. */
function pager(first, count, size, total, turn) {
  const step = (label, to, possible) => button(label, () => turn(to), { disabled: !possible });
  const range = `${(first + 1).toLocaleString("en")} to ${(first + count).toLocaleString("en")} of ${total.toLocaleString("en")}`;
  return total > size && [step("Previous", first - size, first > 0), el("span.faint", {}, range), step("Next", first + size, first + size < total)];
}

const CRC_TABLE = Uint32Array.from({ length: 256 }, (_, byte) => {
  for (let bit = 0; bit < 8; bit++) byte = (byte >>> 1) ^ (byte & 1 ? 0xedb88320 : 0);
  return byte;
});

/** Of text or bytes, in hexadecimal. The browser's own hashes are not there over plain HTTP. */
function crc32(data) {
  const bytes = typeof data === "string" ? new TextEncoder().encode(data) : new Uint8Array(data);
  const crc = bytes.reduce((state, byte) => (state >>> 8) ^ CRC_TABLE[(state ^ byte) & 255], -1);
  return (~crc >>> 0).toString(16).padStart(8, "0");
}
