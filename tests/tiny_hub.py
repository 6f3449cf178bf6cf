"""Hugging Face models small enough to make on the spot, with random weights and real tokenizers and processors."""

import tokenizers
import torch
import transformers as hf

SPECIAL = ["<pad>", "<s>", "<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>"]
TEMPLATE = (
    "<s>{% for turn in messages %}{{ turn.role | capitalize }}:{% for part in turn.content %}"
    "{{ '<image>' if part.type == 'image' else ' ' + part.text }}{% endfor %}<end_of_utterance>\n{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)
TEXT = "There is a small large red blue green circle square ring at the top left right bottom. We see the centre has"
LAYERS = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
VISION = {**LAYERS, "num_hidden_layers": 1, "image_size": 32, "patch_size": 8, "initializer_range": 0.3}


def tokenizer(sentence_piece=False, **named_tokens):
    pre, decoders = tokenizers.pre_tokenizers, tokenizers.decoders
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = pre.Metaspace() if sentence_piece else pre.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.Metaspace() if sentence_piece else decoders.ByteLevel()
    alphabet = sorted(pre.ByteLevel.alphabet())
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=330, special_tokens=SPECIAL, initial_alphabet=alphabet)
    core.train_from_iterator([TEXT], trainer)
    marks = dict(zip(["pad_token", "bos_token", "eos_token"], SPECIAL, strict=False))
    if named_tokens:
        return hf.PreTrainedTokenizerFast(tokenizer_object=core, extra_special_tokens=named_tokens, **marks)
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, additional_special_tokens=SPECIAL[3:], **marks)


def captioner(folder, kind="idefics3", language="llama"):
    torch.manual_seed(0)
    words = tokenizer(sentence_piece=kind == "llava")
    text = {**LAYERS, "model_type": language, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.3}
    text |= {"vocab_size": len(words), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    if kind == "llava":
        vision = {**VISION, "model_type": "clip_vision_model"}
        config = hf.LlavaConfig(vision_config=vision, text_config=text, image_token_index=3, vision_feature_layer=-1)
        images = hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
        processor = hf.LlavaProcessor(images, words, 8, "default", TEMPLATE, num_additional_image_tokens=1)
    else:
        name = {"idefics3": "Idefics3", "smolvlm": "SmolVLM"}[kind]
        config = getattr(hf, f"{name}Config")(vision_config=VISION, text_config=text, image_token_id=3, pad_token_id=0)
        sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
        parts = [getattr(hf, f"{name}ImageProcessor")(**sizes), words]
        parts += [hf.SmolVLMVideoProcessor()] if kind == "smolvlm" else []
        processor = getattr(hf, f"{name}Processor")(*parts, image_seq_len=4, chat_template=TEMPLATE)
    model = hf.AutoModelForImageTextToText.from_config(config)
    model.generation_config.eos_token_id = 2
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def _save(folder, config, processor, **generation):
    torch.manual_seed(0)
    model = hf.AutoModelForImageTextToText.from_config(config)
    for weights in model.parameters():  # each family starts its own way, and some would then ignore the image
        if weights.ndim > 1:
            weights.data.normal_(0, 0.3)
    model.generation_config.update(**generation)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def _text_config(words, **fields):
    tokens = {"vocab_size": len(words), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return {**LAYERS, "num_key_value_heads": 2, "head_dim": 8, **tokens, **fields}


def _qwen(folder, kind, text, vision):
    words = tokenizer(image_token="<image>", video_token="<global-img>")
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
    vision |= {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 4, "out_hidden_size": 32}
    config = hf.AutoConfig.for_model(
        kind,
        text_config=_text_config(words, rope_parameters=rope, **text),
        vision_config=vision | {"patch_size": 8},
        image_token_id=3,
        video_token_id=5,
        vision_start_token_id=4,
    )
    images = hf.Qwen2VLImageProcessor(patch_size=8, size={"shortest_edge": 16**2, "longest_edge": 64**2})
    processor = hf.Qwen2_5_VLProcessor(images, words, hf.Qwen2VLVideoProcessor(), TEMPLATE)
    return _save(folder, config, processor, eos_token_id=2)


def qwen2_5_vl(folder):
    """The number of an image's tokens depends on its shape, and they have positions in three dimensions."""
    return _qwen(folder, "qwen2_5_vl", {}, {"fullatt_block_indexes": [0], "window_size": 32})


def qwen3_5(folder):
    """Its first layer has linear attention, whose cache is written in place."""
    sizes = {f"linear_{part}_head_dim": 8 for part in ("key", "value")}
    sizes |= {f"linear_num_{part}_heads": 2 for part in ("key", "value")}
    text = {"layer_types": ["linear_attention", "full_attention"], **sizes}
    return _qwen(folder, "qwen3_5", text, {"num_position_embeddings": 16})


def gemma3(folder):
    """Its first layer's window is shorter than the prompt, and an image's tokens all see one another."""
    words = tokenizer(boi_token="<image>", image_token="<global-img>", eoi_token="<fake_token_around_image>")
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 12}
    config = hf.Gemma3Config(
        text_config=_text_config(words, **layers),
        vision_config=VISION,
        mm_tokens_per_image=4,
        boi_token_index=3,
        eoi_token_index=4,
        image_token_index=5,
        tie_word_embeddings=False,
    )
    images = hf.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    return _save(folder, config, hf.Gemma3Processor(images, words, TEMPLATE, image_seq_length=4), eos_token_id=[2, 0])


def llava_next(folder):
    """It always cuts an image into as many tiles as its shape needs."""
    words, shapes = tokenizer(sentence_piece=True), [[32, 64], [64, 32], [64, 64]]
    config = hf.LlavaNextConfig(
        vision_config={**VISION, "model_type": "clip_vision_model"},
        text_config=_text_config(words, model_type="mistral"),
        image_token_index=3,
        vision_feature_layer=-1,
        image_grid_pinpoints=shapes,
    )
    sizes = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}, "image_grid_pinpoints": shapes}
    images = hf.LlavaNextImageProcessor(**sizes)
    processor = hf.LlavaNextProcessor(images, words, 8, "default", TEMPLATE, num_additional_image_tokens=1)
    return _save(folder, config, processor, eos_token_id=2)


def florence2(folder):
    """An encoder-decoder, which is asked by a task's token, and must open each answer with <s>."""
    words = tokenizer(image_token="<image>")
    stages = {"depths": [1], "patch_size": [8], "patch_stride": [8], "patch_padding": [0], "patch_prenorm": [False]}
    vision = {**stages, "embed_dim": [32], "num_heads": [4], "num_groups": [4], "window_size": 4, "projection_dim": 32}
    text = {"model_type": "bart", "d_model": 32, "vocab_size": len(words), "pad_token_id": 0, "bos_token_id": 1}
    for side in ("encoder", "decoder"):
        text |= {f"{side}_layers": 1, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 32}
    config = hf.Florence2Config(text_config=text, vision_config=vision, image_token_id=3, tie_word_embeddings=False)
    images = hf.CLIPImageProcessor(size={"height": 32, "width": 32}, do_center_crop=False, image_seq_length=17)
    generation = {"eos_token_id": 2, "decoder_start_token_id": 2, "forced_bos_token_id": 1, "forced_eos_token_id": None}
    return _save(folder, config, hf.Florence2Processor(images, words), **generation)


def blip(folder):
    """It has no prompt, its `generate` is its own, and its tokenizer is WordPiece."""
    letters = "abcdefghijklmnopqrstuvwxyz0123456789"
    pieces = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]", *letters, *(f"##{letter}" for letter in letters), *".,-"]
    pieces += sorted(set(TEXT.lower().replace(".", "").split()) - set(pieces))
    words = hf.BertTokenizer({piece: number for number, piece in enumerate(pieces)})
    text = {**LAYERS, "vocab_size": len(words), "pad_token_id": 0, "bos_token_id": 1, "sep_token_id": 2}
    config = hf.BlipConfig(text_config=text | {"eos_token_id": 4}, vision_config=VISION, tie_word_embeddings=False)
    return _save(folder, config, hf.BlipProcessor(hf.BlipImageProcessor(size={"height": 32, "width": 32}), words))


FAMILIES = {
    "idefics3": captioner,
    "smolvlm": lambda folder: captioner(folder, "smolvlm", "qwen3"),
    "llava": lambda folder: captioner(folder, "llava", "qwen2"),
    **{make.__name__: make for make in (qwen2_5_vl, qwen3_5, gemma3, llava_next, florence2, blip)},
}


def backbone(folder):
    torch.manual_seed(0)
    hf.ViTModel(hf.ViTConfig(**VISION)).save_pretrained(folder)
    hf.ViTImageProcessor().save_pretrained(folder)
    return folder


def siglip(folder):
    torch.manual_seed(0)
    words = tokenizer()
    text = {**LAYERS, "num_hidden_layers": 1, "vocab_size": len(words), "max_position_embeddings": 16}
    text |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    model = hf.SiglipModel(
        hf.SiglipConfig(vision_config={**VISION, "image_size": 224, "patch_size": 56}, text_config=text)
    )
    for layer in model.modules():  # with these at random, every image and every text would have much the same vector
        if isinstance(layer, torch.nn.Embedding) and layer is not model.text_model.embeddings.token_embedding:
            layer.weight.data *= 0.01
    model.save_pretrained(folder)
    hf.SiglipImageProcessor().save_pretrained(folder)
    words.save_pretrained(folder)
    return folder
