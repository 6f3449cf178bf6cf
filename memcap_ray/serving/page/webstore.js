// Small values that are stored at once, so that a reload in the very next moment keeps them.

/** The keys of "localStorage" or "sessionStorage" that have a prefix. A browser may refuse both, and then nothing is kept. */
class WebStore {
  constructor(area, prefix) {
    this.prefix = `memcap ${prefix} `;
    try {
      this.area = window[area];
    } catch {
      this.area = null;
    }
  }

  get(key) {
    return JSON.parse(this.area?.getItem(this.prefix + key) ?? "null");
  }

  values() {
    const keys = Object.keys(this.area ?? {}).filter((key) => key.startsWith(this.prefix));
    return keys.map((key) => this.get(key.slice(this.prefix.length))).filter(Boolean);
  }

  /** Returns whether it was stored. */
  set(key, value) {
    try {
      this.area.setItem(this.prefix + key, JSON.stringify(value));
      return true;
    } catch {
      return false;
    }
  }

  delete(key) {
    this.area?.removeItem(this.prefix + key);
  }
}
