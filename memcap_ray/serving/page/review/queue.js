// The images under review: finding them, keeping them across reloads, captioning them, and writing them out.

const CAPTIONED_AT_ONCE = 4;
const STORED_TOGETHER = 50;
const GRID_PICTURE_SIDE = 320;
const LONGEST_PAUSE_SECONDS = 16;

/**
 * An item has the image's `key` and `name`; the server's `answer` or `error`; the user's `review` (accepted, edited or
 * skipped), `text` and unfinished `draft`; and what was last `sent` to the bank.
 */
class Queue {
  items = new Map();
  files = new Map();
  #waiting = new Set();
  #workers = 0;
  #database = null;

  /** `changed` is called whenever an item has been captioned. */
  constructor(changed) {
    this.changed = changed;
  }

  async restore() {
    try {
      const opening = indexedDB.open(`memcap ${isDefault ? base : urlOf("")}`);
      opening.onupgradeneeded = () => ["items", "files"].forEach((name) => opening.result.createObjectStore(name, { keyPath: "key" }));
      this.#database = await resultOf(opening);
      const all = (name) => resultOf(this.#database.transaction(name).objectStore(name).getAll());
      for (const item of await all("items")) this.items.set(item.key, item);
      for (const { key, file } of await all("files")) this.files.set(key, file);
    } catch (error) {
      notify("storage", `This browser will not keep your review across a reload: ${error.message}`, { failed: true });
    }
    this.caption([...this.items.values()].filter((item) => item.stale));
  }

  /** Add [name, file] pairs. An image that is in the queue already keeps its review. */
  async add(named) {
    const entries = named.map(([name, file]) => ({ key: JSON.stringify([name, file.size, file.lastModified]), name, file }));
    const unstored = entries.filter(({ key }) => !this.files.has(key));
    for (const { key, name, file } of entries) {
      this.files.set(key, file);
      if (!this.items.has(key)) this.items.set(key, { key, name, luck: Math.random(), stale: true });
    }
    this.caption(entries.map(({ key }) => this.items.get(key)).filter((item) => item.stale || item.error));
    for (let at = 0; at < unstored.length; at += STORED_TOGETHER) {
      const some = unstored.slice(at, at + STORED_TOGETHER).filter(({ key }) => this.items.has(key));
      if (!(await this.#write("files", (store) => some.forEach((one) => store.put(one))))) break;
    }
  }

  save(...items) {
    const kept = items.filter((item) => this.items.get(item.key) === item);
    return this.#write("items", (store) => kept.forEach((item) => store.put(item)));
  }

  clear() {
    for (const held of [this.items, this.files, this.#waiting]) held.clear();
    return Promise.all(["items", "files"].map((name) => this.#write(name, (store) => store.clear())));
  }

  /** Resolves to whether it was stored. */
  #write(name, change) {
    if (!this.#database) return false;
    const transaction = this.#database.transaction(name, "readwrite");
    change(transaction.objectStore(name));
    return new Promise((resolve) => {
      transaction.oncomplete = () => resolve(true);
      transaction.onabort = () => {
        const lost = name === "files" ? "all the images. After a reload, add their folder again" : "your review. Export it before a reload";
        notify("storage", `The browser could not keep ${lost}.`, { failed: true });
        resolve(false);
      };
    });
  }

  caption(items) {
    for (const item of items) this.#waiting.add(Object.assign(item, { stale: true }));
    this.save(...items);
    while (this.#workers < CAPTIONED_AT_ONCE && this.#waiting.size) this.#work();
  }

  async #work() {
    this.#workers++;
    for (const item of this.#waiting) {
      this.#waiting.delete(item);
      const outcome = await this.#ask(item);
      // Meanwhile the user may have acted on the caption that it had.
      const untouched = !isApproved(item) && item.draft == null;
      Object.assign(item, untouched && outcome, { stale: false });
      this.save(item);
      this.changed();
    }
    this.#workers--;
  }

  /** While the server is busy or away, it waits and asks again. */
  async #ask(item) {
    for (let pause = 1; this.items.has(item.key); pause = Math.min(2 * pause, LONGEST_PAUSE_SECONDS)) {
      const file = this.files.get(item.key);
      const problem = await problemWith(file);
      if (problem) return { error: problem };
      try {
        const { thumbnail: picture, ...answer } = await askCaption(file, { thumbnail: GRID_PICTURE_SIDE });
        notify("captioning", null);
        return { answer, picture, error: null };
      } catch (error) {
        if (!error.passing || error.status === 500) return { error: error.message };
        notify("captioning", `Captioning is paused, and will go on by itself: ${error.message}`, { failed: true });
        await new Promise((resolve) => setTimeout(resolve, 1000 * pause));
      }
    }
    return {};
  }
}

const resultOf = (request) =>
  new Promise((resolve, reject) => Object.assign(request, { onsuccess: () => resolve(request.result), onerror: () => reject(request.error) }));

const isApproved = (item) => item.review === "accepted" || item.review === "edited";
const textOf = (item) => (isApproved(item) ? item.text : item.answer?.caption ?? "");

/** Why a file cannot be sent, or null. The browser would report a file that has gone as a fault of the network. */
async function problemWith(file) {
  if (file?.size > limits.bytes) return TOO_LARGE;
  const readable = await file?.slice(0, 1).arrayBuffer().catch(() => null);
  return readable ? null : "its file cannot be read any more; add its folder again";
}

/** Every file of a drop as a [name, file] pair, with those in its folders. Call it while the event is being handled. */
async function droppedFiles({ items }) {
  async function within(entry) {
    if (entry.isFile) return [[entry.fullPath.slice(1), await new Promise((...ends) => entry.file(...ends))]];
    const [reader, found] = [entry.createReader(), []];
    for (let some; (some = await new Promise((...ends) => reader.readEntries(...ends))).length; ) {
      found.push(...(await Promise.all(some.map(within))).flat());
    }
    return found;
  }
  const given = [...items].filter((item) => item.kind === "file").map((item) => [item.webkitGetAsEntry(), item.getAsFile()]);
  return (await Promise.all(given.map(([entry, file]) => (entry?.isDirectory ? within(entry) : [[file.name, file]])))).flat();
}

/** As a bulk job writes it. `memory correct --table` leaves out a row while its caption matches its checksum. */
function csvOf(items) {
  const cell = (value) => {
    const text = String(value ?? "");
    const formula = /^[=+\-@]/.test(text.normalize("NFKC").trimStart());
    return `"${formula ? "'" : ""}${text.replaceAll('"', '""')}"`;
  };
  const checksum = (text) => `k${crc32(text.normalize("NFC").trim().split(/\s+/).join(" "))}`;
  const row = (item) => [
    item.name, textOf(item), item.review ?? "unreviewed", item.answer?.confidence, item.answer?.unfamiliar, item.error,
    isApproved(item) ? "" : checksum(textOf(item)),
  ];
  const header = ["image", "caption", "review", "confidence", "unfamiliar", "error", "checksum"];
  return `\ufeff${[header, ...items.map(row)].map((cells) => `${cells.map(cell).join(",")}\r\n`).join("")}`;
}
