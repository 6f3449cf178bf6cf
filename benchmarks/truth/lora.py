"""The control to beat: LoRA fine-tuning of the pretrained captioner, on its stored vision-tower outputs.

Every linear layer of the language model is adapted, at the image's positions too. The rate, the epoch and the beam are
chosen by the CIDEr of decoded validation captions.

Shapes: B images, L tokens of a prompt with all of its image's captions, H the model's width.
"""

import copy
import time
from dataclasses import dataclass, replace

import peft
import torch
from torch.nn.utils.rnn import pad_sequence

from memcap_ray.core.batches import batched
from memcap_ray.core.progress import log
from memcap_ray.encoders.pretrained import join_fp16, load_pretrained
from memcap_ray.evaluation.scoring import caption_split
from memcap_ray.evaluation.split import Split
from memcap_ray.inference import decode_config
from memcap_ray.metrics.cider import cider
from memcap_ray.models.model_inputs import ModelInputs
from memcap_ray.models.pretrained import PretrainedDecoder
from memcap_ray.models.store import Model
from memcap_ray.text.lexicon import SUBWORD_OFFSET

RATES = (3e-4, 1e-3)
BATCH_IMAGES = 4
CHECKS = 3
"""How many times a training is scored on validation."""
LAYERS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def epochs_for(examples: int) -> int:
    return 6 if examples <= 100 else 3


@dataclass
class Tuned:
    model: Model
    settings: dict[str, float]
    seconds: float
    """Of the one training that was kept, up to its chosen step. The other rates and the checks are not counted."""


def fine_tune(base: Model, training: Split, validation: Split, rates: tuple[float, ...] = RATES) -> Tuned:
    best = max((checkpoint for rate in rates for checkpoint in _train(base, training, validation, rate)), key=_score)
    wider = _scored(best.model, validation, 3)
    if wider > _score(best):
        best.settings |= {"beam": 3, "val_CIDEr": wider}
        best.model.manifest = best.model.manifest.model_copy(update={"decode": base.manifest.decode | {"beam": 3}})
    return best


def _score(tuned: Tuned) -> float:
    return tuned.settings["val_CIDEr"]


def _scored(model: Model, split: Split, beam: int) -> float:
    return float(
        cider(caption_split(model, split, None, decode_config(model, {"beam": beam})), split.references).mean()
    )


def _train(base: Model, training: Split, validation: Split, rate: float):
    """Train at one rate, and yield the model at each check."""
    torch.manual_seed(0)
    settings = base.manifest.architecture.model.pretrained
    exact = load_pretrained(settings.name, str(base.device), "fp32")
    whole = copy.deepcopy(exact.model)
    language, head = whole.get_decoder(), whole.get_output_embeddings()
    peft.inject_adapter_in_model(
        peft.LoraConfig(r=16, lora_alpha=32, lora_dropout=0.05, target_modules=LAYERS), language
    )
    weights = [parameter for parameter in language.parameters() if parameter.requires_grad]
    optimiser = torch.optim.AdamW(weights, rate, weight_decay=0.01)
    examples = training.examples
    orders = (torch.randperm(len(examples)).tolist() for _ in range(epochs_for(len(examples))))
    batches = [rows for order in orders for rows in batched(order, BATCH_IMAGES)]
    warm_up, seconds = max(1, len(batches) // 10), 0.0
    for step, rows in enumerate(batches, 1):
        started, chosen = time.monotonic(), [examples[row] for row in rows]
        optimiser.param_groups[0]["lr"] = rate * min(
            step / warm_up, (len(batches) + 1 - step) / (len(batches) - warm_up + 1)
        )
        loss(
            base, language.train(), head, [example.captions for example in chosen], training.store.of_examples(chosen)
        ).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimiser.step()
        optimiser.zero_grad()
        seconds += time.monotonic() - started
        if step * CHECKS // len(batches) > (step - 1) * CHECKS // len(batches):
            merged = copy.copy(exact)
            vars(merged)["model"] = _merged(whole)
            decoder = PretrainedDecoder(ModelInputs(merged, settings, base.manifest.encoder.pixels, stores_tower=True))
            model = replace(base, language=(decoder.vocabulary, decoder.eval()))
            record = {"rate": rate, "steps": step, "beam": 1, "val_CIDEr": _scored(model, validation, 1)}
            log.info("  LoRA %s", record)
            yield Tuned(model, record, seconds)


def _merged(whole: torch.nn.Module) -> torch.nn.Module:
    """Return a copy with the adapters folded into its weights."""
    merged = copy.deepcopy(whole).eval().requires_grad_(False)
    for name, layer in list(merged.named_modules()):
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.merge()
            merged.set_submodule(name, layer.get_base_layer())
    return merged


def loss(base: Model, language, head, captions, features) -> torch.Tensor:
    """Return the mean loss for each token. An image's captions follow one copy of its prompt, and see no other."""
    inputs, columns = base.decoder.inputs, []
    *prompt, last_of_prompt = inputs.tokens_around_tower((None, inputs.task)).tolist()
    end = int(torch.tensor(inputs.pretrained.model.generation_config.eos_token_id).flatten()[-1])
    for texts in captions:
        rows = [(token, place, 0, -100) for place, token in enumerate(prompt)]
        for part, text in enumerate(texts, 1):
            tokens = [piece.token - SUBWORD_OFFSET for piece in base.vocabulary.pieces(text)[:-1]]
            pairs = zip([last_of_prompt, *tokens], [*tokens, end], strict=True)
            rows += [(token, place, part, target) for place, (token, target) in enumerate(pairs, len(prompt))]
        columns.append(torch.tensor(rows, device=base.device))
    tokens_BL, positions_BL, part_BL, targets_BL = pad_sequence(columns, True, -100).unbind(2)
    inputs_BLH = language.get_input_embeddings()(tokens_BL.clamp(min=0))
    images_BMH = join_fp16(torch.stack([torch.tensor(image.vectors_MD) for image in features]))
    inputs_BLH[:, inputs.image_places()] = images_BMH.to(base.device)
    seen_BLL = ((part_BL[:, None] == 0) | (part_BL[:, None] == part_BL[:, :, None])).tril()
    hidden_BLH = language(
        inputs_embeds=inputs_BLH,
        attention_mask=seen_BLL[:, None],
        position_ids=positions_BL.clamp(min=0),
        use_cache=False,
    ).last_hidden_state
    return torch.nn.functional.cross_entropy(head(hidden_BLH[targets_BL >= 0]), targets_BL[targets_BL >= 0])
