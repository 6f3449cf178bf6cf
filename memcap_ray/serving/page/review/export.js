// The queue as a CSV, in the form that a bulk job writes and `memory correct --table` reads (`data/own_tables.py`).

const EXPORTED_COLUMNS = {
  image: (item) => item.name,
  caption: (item) => item.text,
  review: (item) => item.review ?? (hasGap(item.text) ? "unfinished" : "unreviewed"),
  confidence: (item) => item.answer?.confidence,
  unfamiliar: (item) => item.answer?.unfamiliar,
  truncated: (item) => item.answer?.truncated,
  unsure: (item) => (item.isApproved ? "" : item.answer?.unsure?.slice(item.fills.length).map((gap) => gap.text).join("; ")),
  error: (item) => item.error,
  unapproved_typing: (item) => item.typed.length > 0 && item.typed[0].text.trim() !== item.text ? item.typed[0].text : "",
  image_checksum: (item) => item.outcome?.fingerprint?.replace(/.*-/, "k"),
  // A row is left out while its caption matches its checksum, so an approved row has none.
  checksum: (item) => (item.isApproved ? "" : `k${crc32(item.text.normalize("NFC").trim().split(/\s+/).join(" "))}`),
};

/** Images that still wait for a caption have no row, and the user is asked first if there are any. */
async function exportQueue(queue) {
  const hasRow = (item) => !item.isPending || item.isApproved || item.typed.length > 0;
  const waiting = queue.items.filter((item) => !hasRow(item)).length;
  const text = `The export will leave out ${counted(waiting, "image")} whose caption has not come yet.`;
  if (waiting && !(await confirmed({ title: "Export before captioning has finished?", text, verb: "Export the rest" }))) return;
  const items = queue.items.filter(hasRow).sort(ORDERS.name);
  const factNames = bankWording.facts.filter((name) => !Object.hasOwn(EXPORTED_COLUMNS, name.toLowerCase()));
  const columns = [...Object.entries(EXPORTED_COLUMNS), ...factNames.map((name) => [name, (item) => item.facts.get(name)])];
  const rows = items.map((item) => columns.map(([, valueOf]) => valueOf(item)));
  const lines = [columns.map(([name]) => name), ...rows].map((cells) => `${cells.map(csvCell).join(",")}\r\n`);
  const href = URL.createObjectURL(new Blob(["\ufeff", ...lines], { type: "text/csv" }));
  el("a", { href, download: "captions.csv" }).click();
  URL.revokeObjectURL(href);
  const unfinished = items.filter((item) => hasGap(item.text)).length;
  const warning = `The export has ${counted(unfinished, "unfinished caption")}, in which ${GAP_MARK} marks each gap. Do not publish those.`;
  notify("export", unfinished > 0 && warning, { failed: true });
}

/** Text that a spreadsheet would run as a formula gets a quote before it. */
function csvCell(value) {
  const text = String(value ?? "");
  const isFormula = /^[=+\-@]/.test(text.normalize("NFKC").trimStart());
  return `"${isFormula ? "'" : ""}${text.replaceAll('"', '""')}"`;
}
