// A table of facts for the queue's images. The server reads it, and its rows are matched to the images here.

const isTable = (path) => !/(^|\/)(\.|~\$)/.test(path) && limits.tables.some((suffix) => path.toLowerCase().endsWith(suffix));

/** Resolves to the table's `path`, `columns` and `images`, or to null once the user has been told why it cannot be used. */
async function readTable([path, file]) {
  try {
    const problem = await problemWith(file);
    if (problem) throw new Failure(problem);
    return { path, ...(await api("v1/facts/table", { method: "POST", body: file })) };
  } catch (error) {
    notify(`table ${path}`, `No facts were taken from ${path}: ${error.message}`, { failed: true });
    return null;
  }
}

/** Give each item its row's facts, and say what came of it. */
function applyTable(table, queue) {
  const rows = rowsOf(queue.items, table.images);
  const [changes, unlisted] = [new Map(), []];
  for (const item of queue.items) {
    const row = rows.get(item);
    const given = new Map(Object.entries(row?.facts ?? {}));
    if (row) changes.set(item, new Map(table.columns.map((name) => [name, given.get(name) ?? ""])));
    else unlisted.push(item);
  }
  queue.journal.setFacts(changes, { fromTable: true });
  const lacking = bankWording.facts.filter((name) => !table.columns.includes(name));
  const outcome = [
    `${table.path} gives ${inWords(table.columns)} for ${counted(changes.size, "image")}.`,
    lacking.length > 0 && ` It has no column for ${inWords(lacking)}.`,
    unlisted.length > 0 && ` It has no row that is clearly for ${counted(unlisted.length, "image")}, such as ${unlisted[0].name}.`,
  ];
  const example = table.images.length ? `, such as ${table.images[0].image}` : "";
  const unmatched = `No facts were taken from ${table.path}: the images that it lists${example} are not in the queue. Add them first.`;
  notify(`table ${table.path}`, changes.size ? outcome : unmatched, { failed: !changes.size, stays: !changes.size || lacking.length + unlisted.length > 0 });
}

const inWords = (names) => new Intl.ListFormat("en-GB").format(names);

/**
 * Returns a Map from items to their rows. Case is ignored, and a row may lack the extension.
 * The browser does not say where a folder lies, so of the rows and images with one file name, those belong together
 * whose folders end most alike. Where that leaves a doubt, the image gets no row, since a wrong fact is worse than none.
 */
function rowsOf(items, rows) {
  const parsed = (path) => {
    const [fileName = "", ...folders] = path.normalize("NFC").toLowerCase().split("/").filter(Boolean).reverse();
    return { fileName, folders };
  };
  const listed = Map.groupBy(rows.map((row) => ({ row, ...parsed(withoutAddress(row.image)) })), ({ fileName }) => fileName);
  const listedName = ({ fileName }) => (listed.has(fileName) ? fileName : fileName.replace(/\.[^.]*$/, ""));
  const matches = new Map();
  for (const [name, images] of Map.groupBy(items.map((item) => ({ item, ...parsed(item.name) })), listedName)) {
    const namesakes = listed.get(name) ?? [];
    for (const image of images) {
      const entry = closestTo(image, namesakes);
      if (entry && closestTo(entry, images) === image) matches.set(image.item, entry.row);
    }
  }
  return matches;
}

/** The one path of `others` that fits best, or null. One that is the end of the other fits better than one that parts from it. */
function closestTo({ folders }, others) {
  const fitOf = (other) => {
    const shared = Math.min(folders.length, other.folders.length);
    const parting = folders.findIndex((folder, at) => at < shared && folder !== other.folders[at]);
    return parting < 0 ? shared + 0.5 : parting;
  };
  const fits = others.map(fitOf);
  const bestFit = fits.reduce((best, fit) => Math.max(best, fit), 0);
  return fits.length && fits.indexOf(bestFit) === fits.lastIndexOf(bestFit) ? others[fits.indexOf(bestFit)] : null;
}

/** A web address stands for the file that it was downloaded to. */
function withoutAddress(image) {
  if (!/^https?:\/\//.test(image)) return image;
  try {
    return decodeURIComponent(new URL(image).pathname);
  } catch {
    return image;
  }
}
