// The server's page: take an image, ask for its two captions, and send corrections.

const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((node) => [node.id, node]));
// The application may be under a route prefix, and the address may lack the slash after it.
const base = location.origin + location.pathname.replace(/\/?$/, "/");

/** The image on show, with the example that this page taught for it. */
let shown = null;
/** Counts the images asked for, so that a slow answer never replaces a later one. */
let asked = 0;
let editing = false;

async function api(path, options) {
  const response = await fetch(base + path, options).catch(() => {
    throw Object.assign(new Error("the server cannot be reached"), { status: 503 });
  });
  const body = await response.json().catch(() => null);
  if (response.ok && body) return body;
  throw Object.assign(new Error(body?.error ?? `the server answered ${response.status}`), { status: response.status });
}

function formOf(fields) {
  const form = new FormData();
  for (const [name, value] of Object.entries(fields)) form.append(name, value);
  return form;
}

const examplePath = (source, id, rest = "") =>
  `v1/memory/examples/${encodeURIComponent(id)}${rest}${source ? `?${new URLSearchParams({ source })}` : ""}`;

/** Null when the server has no bank. */
async function readBank() {
  const bank = await api("v1/memory").catch((error) => (error.status === 404 ? null : Promise.reject(error)));
  const facts = bank && [`version ${bank.version}`, counted(bank.images, "image"), counted(bank.corrections, "correction")];
  fill(ui.bank, bank ? `Memory: ${facts.join(" · ")}` : "No memory: the model answers alone");
  return bank;
}

function complain(message, retry) {
  ui.problem.hidden = !message;
  fill(ui.problem.firstElementChild, message);
  ui.retry.hidden = !retry;
  ui.retry.onclick = retry;
}

async function load(file) {
  const limit = Number(ui.file.dataset.maxBytes);
  if (file.size > limit) return complain(`${file.name} is larger than ${limit / 2 ** 20} MiB.`);
  const turn = ++asked;
  const ask = (memory) =>
    api(`v1/caption?evidence=true&memory=${memory}`, { method: "POST", body: formOf({ image: file }) });
  ui.result.ariaBusy = "true";
  const known = shown?.file === file;
  const [alone, remembered] = await Promise.allSettled([
    ask(false),
    readBank().then(async (bank) => ({ bank, answer: bank && (await ask(true)) })),
  ]);
  if (turn !== asked) return;
  ui.result.ariaBusy = "false";
  const { bank, answer } = remembered.value ?? {};
  const error = remembered.reason ?? alone.reason;
  const lacking = answer ? "caption without memory" : alone.value ? "caption with memory" : "caption";
  complain(error && `No ${lacking}: ${error.message}`, error?.status >= 500 ? () => load(file) : null);
  if (!answer && !alone.value) return;

  if (!known) {
    if (shown) URL.revokeObjectURL(shown.picture);
    shown = { file, picture: URL.createObjectURL(file) };
    ui.text.value = "";
    report("");
  }
  // The correction that gave the caption can be withdrawn whoever made it, unless its id is redacted.
  if (answer?.pinned?.id) shown.taught = { source: "corrections", id: answer.pinned.id };
  const focused = ui.teach.contains(document.activeElement) && document.activeElement;
  ui.withdraw.hidden = !shown.taught;
  ui.another.hidden = false;
  fill(ui.result, viewer({
    picture: shown.picture,
    answer,
    alone: alone.value,
    thumbnail: (source, id) => base + examplePath(source, id, "/thumbnail"),
    remembers: bank !== null,
    redacted: bank?.redacted,
    footer: bank && (bank.editable ? ui.teach : ui["read-only"]),
  }));
  const next = known && focused ? (focused.hidden ? ui.text : focused) : ui.result.querySelector(".word[tabindex='0']");
  next?.focus({ preventScroll: true });
}

function report(message, failed = false) {
  fill(ui.outcome, message).classList.toggle("warning", failed);
}

/** Send an edit, then caption the image afresh: what is shown is the server's answer, never the typed text. */
async function edit(path, options, done) {
  if (editing) return;
  const [image, turn] = [shown, asked];
  editing = true;
  try {
    // A header holds bytes, and the server compares the token's UTF-8.
    const token = String.fromCharCode(...new TextEncoder().encode(ui.token.value.trim()));
    report("Saving…");
    const message = done(await api(path, { ...options, headers: { Authorization: `Bearer ${token}` } }), image);
    if (turn === asked) await load(image.file);
    if (shown === image) report(message);
  } catch (error) {
    report(error.status === 401 ? "That is not the server’s token." : `The edit failed: ${error.message}`, true);
    if (error.status === 401) ui.token.select();
  } finally {
    editing = false;
  }
}

ui.teach.addEventListener("submit", (event) => {
  event.preventDefault();
  const pin = ui.pin.checked;
  const body = formOf({ image: shown.file, caption: ui.text.value, pin, ...(pin ? {} : { replace: true }) });
  edit("v1/memory/examples", { method: "POST", body }, (stored, image) => {
    image.taught = stored;
    const alike = stored.lookalikes?.length;
    if (!pin) return `Added as an example in version ${stored.bank_version}.`;
    return [
      `Corrected in version ${stored.bank_version}. It was “`, el("bdi", {}, stored.before), "”",
      alike > 0 && ` ${counted(alike, "lookalike")} in the bank would get this caption too.`,
    ];
  });
});
ui.withdraw.addEventListener("click", () => {
  if (!ui.token.reportValidity()) return;
  edit(examplePath(shown.taught.source, shown.taught.id), { method: "DELETE" }, (removal, image) => {
    image.taught = null;
    return `Withdrawn in version ${removal.bank_version}.`;
  });
});
ui.text.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  ui.teach.requestSubmit();
});

for (const button of document.querySelectorAll(".choose")) button.addEventListener("click", () => ui.file.click());
ui.file.addEventListener("change", () => {
  if (ui.file.files.length) load(ui.file.files[0]);
  ui.file.value = ""; // so that the same file can be chosen again
});
document.addEventListener("paste", ({ clipboardData: { files }, target }) => {
  if (files.length && !ui.teach.contains(target)) load(files[0]);
});
for (const kind of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(kind, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dragging", kind === "dragover");
    if (kind === "drop" && event.dataTransfer.files.length) load(event.dataTransfer.files[0]);
  });
}
readBank().catch((error) => fill(ui.bank, `Memory: ${error.message}`));
