// Which bank the page is about, and the token that opens it.

const { limits, tokenVariable: defaultVariable } = JSON.parse(ui.settings.textContent);
const namedBank = new URLSearchParams(location.search).get("bank");
const bankName = namedBank ?? "default";
const isDefault = bankName === "default";
const tokenVariable = isDefault ? defaultVariable : `${defaultVariable}_${bankName.replace(/[.-]/g, "_").toUpperCase()}`;
// The application may be under a route prefix, and the address may lack the slash after it.
const base = location.origin + location.pathname.replace(/\/?$/, "/");

/** The token lasts as long as its tab, so that a reload keeps it and the next user of the browser does not. */
class Session {
  #store = new WebStore("sessionStorage", base);
  #asking = null;
  token = this.#store.get("token") ?? "";

  constructor() {
    ui.signOut.hidden = !this.token;
    ui.signOut.addEventListener("click", () => {
      this.#store.delete("token");
      location.reload();
    });
  }

  get headers() {
    // A header holds bytes, and the server compares the token's UTF-8.
    return this.token ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(this.token))}` } : {};
  }

  get isLocked() {
    return this.#asking !== null;
  }

  /** Resolves once there is another token to try than the `refused` one. The views are hidden meanwhile, and lose nothing. */
  async replace(refused) {
    if (refused === this.token) await (this.#asking ??= this.#ask());
  }

  async #ask() {
    const focused = document.activeElement;
    document.body.classList.add("locked");
    ui.wrongToken.hidden = !this.token;
    ui.token.value = "";
    ui.token.focus();
    await new Promise((resolve) => (ui.signIn.onsubmit = (event) => resolve(event.preventDefault())));
    this.token = ui.token.value.trim();
    this.#store.set("token", this.token);
    this.#asking = null;
    document.body.classList.remove("locked");
    ui.signOut.hidden = false;
    focused?.focus({ preventScroll: true });
  }
}

const session = new Session();
