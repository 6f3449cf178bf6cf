// The images under review: adding them, finding their files, and clearing them.

class Queue {
  shelf = new Shelf((change) => this.#follow(change));
  journal = new Journal(this.shelf);
  #items = new Map();
  /** The files that were added in this tab, which it has even if the browser could not store them. */
  #files = new Map();
  #captioning = new Captioning(this);
  #adding = Promise.resolve();

  /** `changed(change)` is called after each change to the shelf, in this tab or another. */
  constructor(changed) {
    this.changed = changed;
  }

  async restore() {
    await this.shelf.open();
    this.journal.dropOutdatedDrafts();
  }

  get items() {
    return [...this.#items.values()];
  }

  item(key) {
    return this.#items.get(key);
  }

  async fileOf(item) {
    return this.#files.get(item.key) ?? this.shelf.file(item.key);
  }

  #follow(change) {
    const { put = {}, remove = {} } = change;
    if (put.journal || remove.journal) this.journal.invalidate();
    for (const key of [...(put.images ?? []).map((image) => image.key), ...(put.journal ?? []).map((entry) => entry.image)]) {
      if (!this.#items.has(key)) this.#items.set(key, new Item(key, this.shelf, this.journal));
    }
    for (const key of (remove.images ?? []).filter((key) => !this.journal.images.has(key))) {
      this.#items.delete(key);
      this.#files.delete(key);
    }
    if (put.images || put.answers || put.journal?.[0]?.step) this.#captioning.start();
    this.changed(change);
  }

  /**
   * Add lists of [path, file] pairs, one list for each folder. An image that is in the queue already keeps its review.
   * Resolves to the new names of the folders that had to be given one.
   */
  add(folders) {
    const adding = this.#adding.then(() => this.#add(folders));
    this.#adding = adding.catch(() => {});
    return adding;
  }

  async #add(folders) {
    const byPath = Map.groupBy(this.items, (item) => item.image.path);
    const names = new Set(this.items.map((item) => item.name));
    const [images, files, renamed, failed] = [[], [], [], []];
    for (const folder of folders) {
      const unknown = [];
      for (const [path, file] of folder) {
        const same = await this.#sameImage(file, byPath.get(path) ?? []);
        if (same) images.push(same.image);
        if (same?.error) failed.push(same);
        if (same) files.push({ key: same.key, file });
        else unknown.push([path, file]);
      }
      // The browser does not say where a folder lies, so two folders may give their files the same paths.
      let copy = 1;
      while (unknown.some(([path]) => names.has(numbered(path, copy)))) copy++;
      if (copy > 1) renamed.push(numbered(unknown[0][0], copy).split("/")[0]);
      for (const [path, file] of unknown) {
        const image = { key: randomKey(), path, name: numbered(path, copy), luck: Math.random() };
        names.add(image.name);
        images.push(image);
        files.push({ key: image.key, file });
      }
    }
    for (const { key, file } of files) this.#files.set(key, file);
    if (images.length) this.shelf.addImages(images, files);
    this.captionAgain(failed);
    return renamed;
  }

  /** Of the items with this file's path, the one that is this file, or else one whose own file is lost. */
  async #sameImage(file, namesakes) {
    const fingerprint = namesakes.length > 0 && (await fingerprintOf(file));
    const theirs = await Promise.all(namesakes.map(async (item) => item.outcome?.fingerprint ?? fingerprintOf(await this.fileOf(item))));
    return namesakes[theirs.indexOf(fingerprint)] ?? namesakes[theirs.indexOf(null)];
  }

  captionAgain(items) {
    const answers = items.filter((item) => !item.isPending).map((item) => ({ ...item.outcome, key: item.key, stale: true }));
    if (answers.length) this.shelf.change({ put: { answers } });
  }

  /** Only the entries that this tab knows of are removed. */
  clear(items) {
    const [keys, journal] = [items.map((item) => item.key), items.flatMap((item) => item.allEntries.map((entry) => entry.key))];
    this.shelf.change({ remove: { images: keys, files: keys, answers: keys, receipts: keys, journal } });
  }
}

/** As a file manager names a second copy: "photos (2)/a.jpg", or "a (2).jpg" for a file in no folder. */
function numbered(path, copy) {
  if (copy === 1) return path;
  return path.includes("/") ? path.replace("/", ` (${copy})/`) : path.replace(/(\.[^.]*)?$/, ` (${copy})$1`);
}
