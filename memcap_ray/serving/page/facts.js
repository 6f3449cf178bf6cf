// What the user knows of an image, such as its brand: which facts the bank takes, showing them, and asking for them.

/** The names of the bank's `facts`, and whether it `omitsUnsure` words, as they were last read. */
let bankWording = { facts: [], omitsUnsure: false };

async function readBankWording() {
  try {
    const answer = await api("v1/facts");
    bankWording = { facts: answer.facts.map(({ name }) => name), omitsUnsure: answer.omits_unsure };
  } catch (error) {
    if (error.status !== 404) throw error;
  }
  return bankWording;
}

/** Facts are a Map from names to values. This gives the pairs that the bank knows, in its order. */
const knownFacts = (facts) => bankWording.facts.filter((name) => facts.has(name)).map((name) => [name, facts.get(name)]);

/** The values of a request's `fact`. */
const factFields = (facts) => knownFacts(facts).map((pair) => pair.join("="));

/** The same text for the same facts, which is empty for none. */
const signatureOf = (facts) => (facts.size ? JSON.stringify([...facts].sort()) : "");

/** The options of a caption from the bank. What it would leave out is marked, so that the user can fill it in. */
const wordingOptions = (facts) => ({ fact: factFields(facts), unsure: bankWording.omitsUnsure ? "mark" : null });

function factList(pairs) {
  const row = ([name, value]) => el("li", {}, el("span.faint", {}, name), " ", el("bdi", {}, value));
  return pairs.length > 0 && el("ul.facts", { "aria-label": "Facts" }, pairs.map(row));
}

/**
 * Ask for facts in a dialog. Each of `scopes` has a `label` and the `facts` of each of its images, and `others` are
 * facts whose values are suggested. Resolves to the chosen `scope` and the `changes`, or to null if there are none.
 * A field that the user does not type in changes nothing, and one that is emptied takes the fact away.
 */
async function askFacts(scopes, others = []) {
  const typedIn = new Set();
  const valuesOf = (name, images) => [...new Set(images.map((facts) => facts.get(name) ?? ""))];
  const fields = new Map(bankWording.facts.map((name, at) => {
    const attributes = { type: "text", dir: "auto", maxlength: limits.fact, list: `suggestions${at}`, autofocus: at === 0 && "" };
    return [name, el("input", { ...attributes, oninput: () => typedIn.add(name) })];
  }));
  const row = ([name, field], at) => [
    el("label", {}, el("span.label", {}, name), field),
    el("datalist", { id: `suggestions${at}` }, valuesOf(name, others).filter(Boolean).map((value) => el("option", { value }))),
  ];
  const scopeMenu = el("select", { "aria-label": "Set them on", onchange: showValues, hidden: scopes.length < 2 && "" },
    scopes.map(({ label }) => el("option", {}, label)));

  function showValues() {
    for (const [name, field] of [...fields].filter(([name]) => !typedIn.has(name))) {
      const [value, ...differing] = valuesOf(name, scopes[scopeMenu.selectedIndex].facts);
      Object.assign(field, differing.length ? { value: "", placeholder: "Each keeps its own" } : { value, placeholder: "Not given" });
    }
  }

  const onsubmit = (event) => {
    event.preventDefault();
    dialog.close("yes");
  };
  const dialog = el("dialog.panel", { "aria-label": "Set facts" },
    el("form.fields", { onsubmit },
      el("h2", {}, "Set facts"),
      scopeMenu,
      [...fields].map(row),
      el("div.tools", {}, button("Cancel", () => dialog.close()), el("button.button.primary", {}, "Set"))));
  showValues();
  const closed = showDialog(dialog);
  dialog.querySelector("input").select();
  await closed;
  if (dialog.returnValue !== "yes" || !typedIn.size) return null;
  const changes = new Map([...typedIn].map((name) => [name, fields.get(name).value.trim().replace(/\s+/g, " ")]));
  return { scope: scopes[scopeMenu.selectedIndex], changes };
}

/** An empty value takes its fact away. */
const withChanges = (facts, changes) => new Map([...new Map([...facts, ...changes])].filter(([, value]) => value));
