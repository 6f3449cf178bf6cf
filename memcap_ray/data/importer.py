"""From annotation files and images to a dataset."""

import json
from concurrent.futures import ThreadPoolExecutor

from memcap_ray.core.errors import InputError
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location, Where, digest
from memcap_ray.data.dataset import Dataset, Example

FLICKR_LISTS = {"train": "train", "val": "dev", "test": "test"}


def import_dataset(
    source: str, out: Where, images: str | None = None, format: str | None = None, name: str | None = None
) -> Dataset:
    file = Location(source)
    if file.is_folder():
        file = file / "Flickr8k.token.txt"
    text = file.read_bytes().decode("utf-8-sig")
    found: dict[str, tuple[str, list[str], str | None]] = {}
    if file.name.endswith(".jsonl"):
        for row in map(json.loads, text.splitlines()):
            entry = found.setdefault(str(row.get("id", row["image"])), (row["image"], [], row.get("split")))
            entry[1].extend(row.get("captions") or [row["caption"]])
    elif file.name.endswith(".json"):
        for row in json.loads(text)["images"]:
            path = "/".join(filter(None, [row.get("filepath"), row["filename"]]))
            split = row["split"].replace("restval", "train")
            found[str(row.get("cocoid", path))] = (path, [sentence["raw"] for sentence in row["sentences"]], split)
    else:
        splits = {
            image: split
            for split, part in FLICKR_LISTS.items()
            for image in (file.parent / f"Flickr_8k.{part}Images.txt").read_bytes().decode().split()
        }
        for line in text.splitlines():
            key, _, caption = line.partition("\t")
            image = key.rpartition("#")[0]
            found.setdefault(image, (image, [], splits.get(image)))[1].append(caption)
    first = next(iter(found.values()))[0]
    root = Location(images) if images else file.parent if (file.parent / first).exists() else file.parent / "images"

    def example(id: str) -> Example | None:
        image, captions, split = found[id]
        try:
            if split is None:
                raise InputError("it is on no split list")
            hash = digest((root / image).read_bytes())
        except InputError as error:
            log.warning("Skipped %s: %s", id, error)
            return None
        return Example(id, str(root / image), hash, [" ".join(caption.split()) for caption in captions], split)

    with ThreadPoolExecutor(4) as pool:
        return Dataset.write(out, name or file.parent.name, filter(None, pool.map(example, found)))
