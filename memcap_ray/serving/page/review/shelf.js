// What the browser keeps of a review. Every tab of one bank has a copy of it, and tells the others of its changes.

/**
 * Each kind of record has its own store and its own writer, so that no write can replace what it did not mean to:
 *   images     what was added to the queue
 *   answers    what the server said of each image
 *   receipts   what was last sent to the bank for each image
 *   journal    what the user did and typed, in entries that are never changed
 * A fifth store has the images' files, which are read only when they are needed.
 */
const STORES = ["images", "answers", "receipts", "journal"];
const FILES_STORED_TOGETHER = 50;

class Shelf {
  name = `memcap ${isDefault ? base : urlOf("")}`;
  /** For each store, its records by their keys. */
  records = Object.fromEntries(STORES.map((store) => [store, new Map()]));
  #database = null;
  #tabs = new BroadcastChannel(this.name);
  /** The journal's entries that the database has not yet confirmed. It drops such writes when the page is reloaded. */
  #unconfirmed = new WebStore("localStorage", `journal ${urlOf("")}`);

  /** `changed(change)` is called after each change, in this tab or another. */
  constructor(changed) {
    this.changed = changed;
  }

  async open() {
    const unconfirmed = this.#unconfirmed.values();
    const opening = this.#openDatabase().then((database) => (this.#database = database));
    await opening.catch(() => {});
    // Not before the files can be read, and not after the records are: a change in between would be missed.
    this.#tabs.onmessage = ({ data }) => this.#apply(data);
    try {
      await opening;
      const reading = this.#database.transaction(STORES);
      const stored = await Promise.all(STORES.map((store) => resultOf(reading.objectStore(store).getAll())));
      // What another tab has announced meanwhile is newer.
      const unheard = STORES.map((store, at) => [store, stored[at].filter(({ key }) => !this.records[store].has(key))]);
      this.#apply({ put: Object.fromEntries(unheard) });
    } catch (error) {
      notify("storage", `This browser will not keep your images across a reload: ${error.message}`, { failed: true });
    }
    if (unconfirmed.length) this.change({ put: { journal: unconfirmed } });
  }

  async #openDatabase() {
    const request = indexedDB.open(this.name, 2);
    request.onupgradeneeded = () => createStores(request);
    request.onblocked = () => notify("storage", "Close this page’s older tabs, to open your review here.", { failed: true });
    return resultOf(request).finally(() => notify("storage", null));
  }

  /** `change.put` has lists of records and `change.remove` lists of keys, by store. Resolves once it is stored. */
  async change(change) {
    const entries = change.put?.journal ?? [];
    for (const entry of entries) this.#unconfirmed.set(entry.key, entry);
    for (const key of change.remove?.journal ?? []) this.#unconfirmed.delete(key);
    const written = this.#write(change, "your review. Export it before a reload");
    this.#tabs.postMessage(change);
    this.#apply(change);
    if (await written) for (const entry of entries) this.#unconfirmed.delete(entry.key);
  }

  /** Add images with their `{key, file}`s. Other tabs hear of them only once they can read the files. */
  async addImages(images, files) {
    const lost = "all the images. After a reload, add their folder again";
    const written = this.#write({ put: { images } }, lost);
    this.#apply({ put: { images } });
    const isStillWanted = ({ key }) => this.records.images.has(key);
    for (let at = 0, working = await written; working && at < files.length; at += FILES_STORED_TOGETHER) {
      working = await this.#write({ put: { files: files.slice(at, at + FILES_STORED_TOGETHER).filter(isStillWanted) } }, lost);
    }
    this.#tabs.postMessage({ put: { images: images.filter(isStillWanted) } });
  }

  async file(key) {
    const reading = this.#database?.transaction("files").objectStore("files").get(key);
    return reading && (await resultOf(reading).catch(() => null))?.file;
  }

  #apply(change) {
    for (const store of STORES) {
      for (const record of change.put?.[store] ?? []) this.records[store].set(record.key, record);
      for (const key of change.remove?.[store] ?? []) this.records[store].delete(key);
    }
    this.changed(change);
  }

  /** Resolves to whether it was stored. If not, the user is told that the browser could not keep what `lost` names. */
  async #write({ put = {}, remove = {} }, lost) {
    if (!this.#database) return false;
    try {
      const transaction = this.#database.transaction(Object.keys({ ...put, ...remove }), "readwrite");
      for (const store in put) for (const record of put[store]) transaction.objectStore(store).put(record);
      for (const store in remove) for (const key of remove[store]) transaction.objectStore(store).delete(key);
      await new Promise((oncomplete, onabort) => Object.assign(transaction, { oncomplete, onabort }));
      return true;
    } catch {
      notify("storage", `The browser could not keep ${lost}.`, { failed: true });
      return false;
    }
  }
}

const resultOf = (request) =>
  new Promise((resolve, reject) => Object.assign(request, { onsuccess: () => resolve(request.result), onerror: () => reject(request.error) }));

/** The database's first version had all of an image in one record of "items". A review that is under way is carried over. */
function createStores({ result: database, transaction }) {
  const missing = [...STORES, "files"].filter((store) => !database.objectStoreNames.contains(store));
  for (const store of missing) database.createObjectStore(store, { keyPath: "key" });
  if (!database.objectStoreNames.contains("items")) return;
  transaction.objectStore("items").getAll().onsuccess = ({ target }) => {
    const put = (store, record) => transaction.objectStore(store).put(record);
    for (const { key, name, luck, review, text, draft, sent } of target.result) {
      const note = (time, entry) => put("journal", { key: `${time} ${key}`, image: key, name, time, ...entry });
      put("images", { key, name, path: name, luck });
      if (review === "edited") note(1, { kind: "draft", text, typed: true });
      if (review) note(2, { kind: "decision", review, text });
      if (draft != null) note(3, { kind: "draft", text: draft, typed: true });
      if (sent) put("receipts", { ...sent, key, state: "stored" });
    }
    database.deleteObjectStore("items");
  };
}
