// Asking the server for the captions that the queue lacks.

const CAPTIONED_AT_ONCE = 4;
const GRID_PICTURE_SIDE = 320;
const LONGEST_PAUSE_SECONDS = 16;

class Captioning {
  #queue;
  #running = false;
  #asked = new Set();
  /** The promise of the bank's wording, which is read once for each run of captions. */
  #wording = null;

  constructor(queue) {
    this.#queue = queue;
  }

  /** One tab captions at a time, and another takes over if it is closed. Over plain HTTP there is no lock, and all do. */
  async start() {
    if (this.#running || !this.#next()) return;
    this.#running = true;
    this.#wording = null;
    const work = () => Promise.all(Array.from({ length: CAPTIONED_AT_ONCE }, () => this.#work()));
    await (navigator.locks?.request(this.#queue.shelf.name, work) ?? work());
    this.#running = false;
    this.start();
  }

  #next() {
    return this.#queue.items.find((item) => item.isPending && !this.#asked.has(item));
  }

  async #work() {
    for (let item; (item = this.#next()); ) {
      this.#asked.add(item);
      const { facts, signature } = item;
      const outcome = await this.#ask(item, facts);
      const isWanted = item.isPending && item.signature === signature;
      if (isWanted) this.#queue.shelf.change({ put: { answers: [{ key: item.key, signature, ...outcome }] } });
      this.#asked.delete(item);
    }
  }

  /** While the server is busy or away, it waits and asks again. */
  async #ask(item, facts) {
    const file = await this.#queue.fileOf(item);
    const fingerprint = (await fingerprintOf(file)) ?? item.outcome?.fingerprint;
    for (let pause = 1; item.isPending; pause = Math.min(2 * pause, LONGEST_PAUSE_SECONDS)) {
      const problem = await problemWith(file);
      if (problem) return { error: problem, fingerprint };
      try {
        await (this.#wording ??= readBankWording());
        const { thumbnail: picture, ...answer } = await askCaption(file, { thumbnail: GRID_PICTURE_SIDE, ...wordingOptions(facts) });
        notify("captioning", null);
        return { answer, picture, fingerprint };
      } catch (error) {
        this.#wording = null;
        if (!error.passing || error.status === 500) return { error: error.message, fingerprint };
        notify("captioning", `Captioning is paused, and will go on by itself: ${error.message}`, { failed: true });
        await new Promise((resolve) => setTimeout(resolve, 1000 * pause));
      }
    }
    notify("captioning", null);
    return {};
  }
}
