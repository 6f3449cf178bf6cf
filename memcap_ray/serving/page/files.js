// The user's image files: finding them in a drop, and telling whether they can be sent and whether two are the same.

const TOO_LARGE = `it is larger than ${limits.bytes / 2 ** 20} MiB`;
const UNREADABLE = "its file cannot be read any more; add its folder again";

/**
 * The files of a drop, as one list of [path, file] pairs for each folder or file that was dropped.
 * Call it while the event is being handled.
 */
async function droppedFiles({ items }) {
  async function within(entry) {
    if (entry.isFile) return [[entry.fullPath.slice(1), await new Promise((...ends) => entry.file(...ends))]];
    const [reader, files] = [entry.createReader(), []];
    for (let entries; (entries = await new Promise((...ends) => reader.readEntries(...ends))).length; ) {
      files.push(...(await Promise.all(entries.map(within))).flat());
    }
    return files;
  }
  const given = [...items].filter((item) => item.kind === "file").map((item) => [item.webkitGetAsEntry(), item.getAsFile()]);
  return Promise.all(given.map(([entry, file]) => (entry?.isDirectory ? within(entry) : [[file.name, file]])));
}

/** Why a file cannot be sent, or null. The browser would report a file that has gone as a fault of the network. */
async function problemWith(file) {
  if (file?.size > limits.bytes) return TOO_LARGE;
  const readable = await file?.slice(0, 1).arrayBuffer().catch(() => null);
  return readable ? null : UNREADABLE;
}

/** A file's size and checksum, as in "1z4-0a1b2c3d", or null if it cannot be sent. */
async function fingerprintOf(file) {
  const bytes = file?.size <= limits.bytes && (await file.arrayBuffer().catch(() => null));
  return bytes ? `${file.size.toString(36)}-${crc32(bytes)}` : null;
}

const CRC_TABLE = Uint32Array.from({ length: 256 }, (_, byte) => {
  for (let bit = 0; bit < 8; bit++) byte = (byte >>> 1) ^ (byte & 1 ? 0xedb88320 : 0);
  return byte;
});

/** Of text or bytes, in hexadecimal. The browser's own hashes are not there over plain HTTP. */
function crc32(data) {
  const bytes = typeof data === "string" ? new TextEncoder().encode(data) : new Uint8Array(data);
  let crc = -1;
  for (let at = 0; at < bytes.length; at++) crc = (crc >>> 8) ^ CRC_TABLE[(crc ^ bytes[at]) & 255];
  return (~crc >>> 0).toString(16).padStart(8, "0");
}
