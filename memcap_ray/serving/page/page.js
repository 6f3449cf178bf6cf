// The page: switching between its three views, and taking images by a chooser, a drop or a paste.

const views = {
  review: new ReviewView(explain),
  bank: new BankView(),
  evidence: new EvidenceView(),
};
let current = null;

/** Put a view on show. The caller says what it is to show. */
function reveal(name) {
  current = name;
  if (location.hash !== `#${name}`) history[location.hash ? "pushState" : "replaceState"](null, "", `#${name}`);
  for (const other in views) ui[`${other}View`].hidden = other !== name;
  for (const link of document.querySelectorAll(".views a")) link.ariaCurrent = link.hash === `#${name}` ? "page" : null;
  return views[name];
}

async function explain(file, name, origin) {
  await restored;
  reveal("evidence").open(file, name, origin);
}

/** `folders` has a list of [path, file] pairs for each folder or single file. */
async function enqueue(folders) {
  await restored;
  if (current !== "review") reveal("review").show();
  await views.review.add(folders);
}

/** One image that is dropped or pasted is explained, unless a review is under way. Anything else is for the queue. */
function take(folders) {
  const [first, ...others] = folders.flat();
  const reviewing = current === "review" && views.review.queue.items.length > 0;
  const isOneImage = first && !others.length && !first[0].includes("/") && !isTable(first[0]);
  return isOneImage && !reviewing ? explain(first[1]) : enqueue(folders);
}

const eachAlone = (files) => [...files].map((file) => [[file.name, file]]);

function followAddress() {
  const name = location.hash.slice(1);
  reveal(Object.hasOwn(views, name) ? name : "review").show();
}

for (const chooser of document.querySelectorAll("[data-chooses]")) {
  chooser.addEventListener("click", () => ui[chooser.dataset.chooses].click());
}
const choosers = {
  file: ([file]) => explain(file),
  files: (files) => enqueue(eachAlone(files)),
  table: (files) => enqueue(eachAlone(files)),
  folder: (files) => enqueue([files.map((file) => [file.webkitRelativePath, file])]),
};
for (const [id, chosen] of Object.entries(choosers)) {
  ui[id].addEventListener("change", ({ target }) => {
    if (target.files.length) chosen([...target.files]);
    target.value = ""; // so that the same file can be chosen again
  });
}
document.addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  // Text that is copied from a spreadsheet comes with a picture of itself.
  if (!files.length || (types.includes("text/plain") && event.target.closest?.("textarea, input"))) return;
  event.preventDefault();
  take(eachAlone(files));
});
for (const kind of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(kind, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dragging", kind === "dragover");
    const unread = (error) => notify("added", `That could not be read: ${error.message}`, { failed: true });
    if (kind === "drop") droppedFiles(event.dataTransfer).then(take, unread);
  });
}
window.addEventListener("hashchange", () => restored.then(followAddress));

// The summary reports a server that is out of reach.
const restored = offerBanks().catch(() => {}).then(() => views.review.restore()).then(() => current ?? followAddress());
