// Asking the server.

const ANSWER_SECONDS = 180;
const LONGEST_LIST = 1000;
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
  url.searchParams.set("bank", bankName);
  return url.href;
}

/** Ask the server, and return what `read` makes of its response. If the token is refused, the user is asked for one. */
async function api(path, { seconds = ANSWER_SECONDS, read = (response) => response.json(), ...options } = {}) {
  const [stop, { token, headers }] = [new AbortController(), session];
  const timer = setTimeout(() => stop.abort(), 1000 * seconds);
  const response = await fetch(urlOf(path), { ...options, headers, signal: stop.signal }).catch(() => null);
  const body = await (response?.ok ? read(response) : response?.json())?.catch(() => null);
  clearTimeout(timer);
  if (response?.ok && body) return body;
  if (stop.signal.aborted) throw new Failure(`the server did not answer in ${seconds} s`);
  if (!response) throw new Failure("the server cannot be reached");
  if (response.ok) throw new Failure("the server’s answer was cut off");
  const { status } = response;
  if (status !== 401) throw new Failure(body?.error ?? PLAIN_ERRORS[status] ?? `the server answered ${status}`, status);
  await session.replace(token);
  return api(path, { seconds, read, ...options });
}

/** A field whose value is a list is repeated, and one that is null is left out. */
function formOf(fields, form = new FormData()) {
  for (const [name, values] of Object.entries(fields)) {
    for (const value of [values].flat()) if (value != null) form.append(name, value);
  }
  return form;
}

const withQuery = (path, query) => `${path}?${formOf(query, new URLSearchParams())}`;
const recordPath = (source, id, rest = "") => withQuery(`v1/memory/examples/${encodeURIComponent(id)}${rest}`, { source });
/** An <img> cannot send the token, so the page fetches the file itself. */
const askThumbnail = (source, id) => api(recordPath(source, id, "/thumbnail"), { read: (response) => response.blob() });
const askCaption = (image, query) => api(withQuery("v1/caption", query), { method: "POST", body: formOf({ image }) });
const askRecords = (query) => api(withQuery("v1/memory/examples", query));

/** What stands for the bank's summary when the token can only caption. */
const CAPTION_ONLY = { editable: false, redacted: true, captionOnly: true };
/** The bank's summary as it was last read: undefined before that, and null when the server has no bank. */
let memory;

async function readMemory() {
  try {
    memory = await api("v1/memory");
  } catch (error) {
    fill(ui.summary, `Memory: ${error.message}`);
    if (error.status !== 403 && error.status !== 404) throw error;
    memory = error.status === 403 ? CAPTION_ONLY : null;
  }
  fill(ui.summary, summaryText());
  return memory;
}

function summaryText() {
  if (!memory) return isDefault ? "No memory: the model answers alone" : "There is no such bank";
  if (memory.captionOnly) return "This token can only caption";
  return `Memory: version ${memory.version} · ${counted(memory.images, "image")} · ${counted(memory.corrections, "correction")}`;
}

/** Offer the banks that the caller can use, if there is a choice. An address that names none leads to one of them. */
async function offerBanks() {
  // For a bank that has a token, this asks for it even if the server has other banks that need none.
  if (namedBank) await readMemory().catch(() => null);
  const names = (await api("v1/models")).data.map((bank) => bank.id);
  const open = (name, how) => location[how](`?${new URLSearchParams({ bank: name })}${location.hash}`);
  if (!namedBank && !names.includes(bankName)) return new Promise(() => open(names[0], "replace"));
  fill(ui.banks, [...new Set([...names, bankName])].map((name) => el("option", { selected: name === bankName }, name)));
  ui.banks.hidden = ui.banks.length < 2;
  ui.banks.addEventListener("change", () => open(ui.banks.value, "assign"));
}
