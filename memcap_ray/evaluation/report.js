// The report's samples: a row of images, and the viewer for the one that is picked.

const { samples, thumbnails } = JSON.parse(document.getElementById("evidence").textContent);
const pictures = new Map(thumbnails.map(([source, id, uri]) => [JSON.stringify([source, id]), uri]));
const thumbnail = (source, id) => pictures.get(JSON.stringify([source, id]));
const panel = document.getElementById("sample");
const footers = [...panel.querySelectorAll(".footer")];

const tabs = samples.map((sample, at) => {
  const onclick = () => {
    tabs.forEach((tab, other) => (tab.ariaSelected = String(other === at)));
    fill(panel, viewer({ ...sample, records: { thumbnail }, footer: footers[at] })).ariaLabel = sample.id;
  };
  return el("button.thumb", { type: "button", role: "tab", "aria-label": sample.id, onclick },
    sample.picture ? el("img", { src: sample.picture, alt: "" }) : at + 1);
});
rove(tabs);
panel.role = "tabpanel";
panel.before(el("div.tabs", { role: "tablist", "aria-label": "Samples" }, tabs));
tabs[0]?.click();
