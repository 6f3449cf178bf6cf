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


def tokenizer(sentence_piece=False):
    pre, decoders = tokenizers.pre_tokenizers, tokenizers.decoders
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = pre.Metaspace() if sentence_piece else pre.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.Metaspace() if sentence_piece else decoders.ByteLevel()
    alphabet = sorted(pre.ByteLevel.alphabet())
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=330, special_tokens=SPECIAL, initial_alphabet=alphabet)
    core.train_from_iterator([TEXT], trainer)
    marks = dict(zip(["pad_token", "bos_token", "eos_token"], SPECIAL, strict=False))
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
