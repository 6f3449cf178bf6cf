"""Score paragraphs on the chest X-rays, and measure Fei's two claims there or on Flickr8k:

    python -m benchmarks.paragraphs SET [PART ...] --data DIR --work DIR [--overrides KEY=VALUE ...]

sentences  the method that needs no training, beside copying, a constant, and a linear probe of the findings
trained    the job's recipe, alone and with a bank of its own training set
grown      the same recipe on a few images, with a growing bank, against training on all
ablation   the IMAP paper's Table 2, with the training text's commonest phrases in place of DenseCap's

`--data` holds the sets as `benchmarks/truth/sets.py` lists them. Features, runs and captions are kept in `--work`, so
give other overrides another folder.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks.paragraphs import findings, systems
from benchmarks.paragraphs.phrases import common_phrases
from benchmarks.paragraphs.systems import Bench
from benchmarks.truth.sets import SOURCES, open_set
from memcap_ray.building.extraction import extract
from memcap_ray.core.progress import show_progress
from memcap_ray.data.dataset import Example
from memcap_ray.evaluation.split import scored_examples
from memcap_ray.evaluation.summary import text_table
from memcap_ray.metrics.coco import Scorer, paired_bootstrap
from memcap_ray.metrics.diagnostics import diagnose
from memcap_ray.pipeline.studies import ablation
from memcap_ray.runtime import Runtime

RECIPES = {"iu_xray": "imap", "flickr8k": "captioner"}
PARTS = ("sentences", "trained", "grown", "ablation")
PHRASES = 400
TABLE_2 = (
    "study.variants=[IMAP, w/o memory, w/o language, coverage]",
    "scst={epochs: 2, batch_images: 48, learning_rate: 2.0e-4, baseline: greedy, samples: 1}",
    "decode.drop_repeats=false",  # the paper is about how often the model itself repeats
    "decode.trigram_penalty=0",
)
GAINS = {
    "A bank of the model's own training set": (systems.REMEMBERING, systems.ALONE),
    "The same for the model of few images": (systems.SMALL_OWN, systems.SMALL),
    "Keys of unseen images, over those of memorised ones": (systems.SMALL_UNSEEN, systems.SMALL_OWN),
    "Growing the bank to all images": (systems.SMALL_GROWN, systems.SMALL_OWN),
    "Retraining on all images, and rebuilding the bank": (systems.REMEMBERING, systems.SMALL_OWN),
}


def difference(ours_I: np.ndarray, theirs_I: np.ndarray) -> str:
    return "{:+z.1f} ({:+z.1f} to {:+z.1f})".format(*paired_bootstrap(ours_I, theirs_I))


def labels(table: Path, examples: list[Example]) -> np.ndarray:
    return findings.labelled(table, [example.image for example in examples])


def measures(captions: list[str], scorer: Scorer, has_IF: np.ndarray | None) -> dict[str, float]:
    overall, diagnostics = scorer.score(captions, meteor=False).overall, diagnose(captions)
    row = {name: overall[name] for name in ("CIDEr", "BLEU-4")}
    row |= {"Distinct %": 100 * diagnostics["distinct_captions"], "Restated %": 100 * diagnostics["restated_sentences"]}
    if has_IF is not None:
        row["Contradictory %"] = 100 * np.mean(list(map(findings.contradicts_itself, captions)))
        row |= findings.scores(findings.asserted(captions), has_IF)
    return row


def probe_scores(bench: Bench, table: Path) -> dict[str, float]:
    encoder, splits = bench.config("auto", "probe").encoder, []
    for name in ("train", "val", bench.split):
        examples = scored_examples(bench.dataset, name)
        features = extract(bench.dataset, encoder, None, examples).of_examples(examples)
        splits.append((np.array([image.image_G for image in features], np.float32), labels(table, examples)))
    training, validation, (vectors_IG, has_IF) = splits
    return findings.scores(findings.linear_probe(training, validation, vectors_IG), has_IF)


def report(bench: Bench, by_seed: dict[str, list[list[str]]], table: Path | None) -> None:
    """Print each system's mean over its seeds. An interval is over the images, after averaging the seeds."""
    examples = scored_examples(bench.dataset, bench.split)
    has_IF = labels(table, examples) if table else None
    with Scorer([example.captions for example in examples]) as scorer:
        ciders = {title: np.mean([scorer.cider(texts) for texts in runs], 0) for title, runs in by_seed.items()}
        rows = {title: [measures(texts, scorer, has_IF) for texts in runs] for title, runs in by_seed.items()}
        people = measures([example.captions[0] for example in examples], scorer, has_IF)
    controls = systems.CONSTANT, systems.COPYING
    body = [
        [
            title,
            *(f"{np.mean([run[name] for run in runs]):.1f}" for name in people),
            *("" if title == control else difference(ciders[title], ciders[control]) for control in controls),
        ]
        for title, runs in rows.items()
    ]
    own = ["" if name in ("CIDEr", "BLEU-4") else f"{value:.1f}" for name, value in people.items()]
    header = ["", *people, "Over the constant", "Over copying"]
    body.append(["The references", *own, "", ""])
    if table:
        probe = {name: f"{value:.1f}" for name, value in probe_scores(bench, table).items()}
        body.append(["A linear probe of the same features", *(probe.get(name, "") for name in people), "", ""])
    print(f"{text_table([header, *body])}\n")
    gains = [[title, difference(*map(ciders.get, pair))] for title, pair in GAINS.items() if ciders.keys() >= set(pair)]
    if gains:
        print(text_table([["", "Gain in CIDEr"], *gains]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("set", choices=RECIPES)
    parser.add_argument("parts", nargs="*", help="by default, all that suit the set")
    parser.add_argument("--overrides", nargs="+", default=[], metavar="KEY=VALUE", help="for the trained models")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--work", type=lambda path: Path(path).resolve(), required=True)
    parser.add_argument("--seeds", type=int, default=3, help="how many")
    parser.add_argument("--few", type=int, default=500, help="how many images the growing bank's model learns from")
    parser.add_argument("--split", choices=["val", "test"], default="test")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}")
    show_progress()
    is_xray, seeds = options.set == "iu_xray", list(range(options.seeds))
    parts = options.parts or (PARTS if is_xray else ("trained", "grown"))
    dataset = open_set(options.set, options.data, options.work)
    bench = Bench(dataset, options.work / f"{options.set}-runs", options.split, RECIPES[options.set], options.overrides)

    results = [bench.sentences()] if "sentences" in parts else []
    results += [bench.trained(seed) for seed in seeds if {"trained", "grown"} & set(parts)]
    results += [bench.grown(seed, options.few) for seed in seeds if "grown" in parts]
    by_seed = defaultdict(list)
    for result in results:
        for title, captions in result.items():
            by_seed[title].append(captions)
    if by_seed:
        report(bench, by_seed, options.data / SOURCES[options.set].table if is_xray else None)
    if "ablation" in parts:
        phrases = common_phrases((example.captions for example in dataset.examples("train")), PHRASES)
        study = (
            *TABLE_2,
            f"encoder.phrases={json.dumps(phrases)}",
            f"study.seeds={seeds}",
            f"evaluate.split={options.split}",
            *options.overrides,
        )
        print(f"\n{ablation(bench.config('imap', 'ablation', *study), Runtime())}")


if __name__ == "__main__":
    main()
