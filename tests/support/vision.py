"""Tiny vision-language models with their real processors and templates, and what plain transformers makes of a chat."""

import copy
import re
from importlib.resources import files

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from nemo_rl.config.data import DataConfig, MediaConfig
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.data.media_files import MediaReader
from nemo_rl.data.messages import to_messages
from nemo_rl.data.prompts import PromptRenderer
from nemo_rl.data.template import Template
from nemo_rl.models.recipe import Recipe
from nemo_rl.models.tokenizer import prepare_tokenizer
from tests.support.family_cases import CONFIGS, lower_gains

FAMILIES = ("idefics3", "qwen2_5_vl")  # SmolVLM is of the first
# These are held whole only in a run with images.
NEWER_FAMILIES = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "gemma3", "gemma4", "mistral3")
FPS = 2.0
_TEXT = dict(hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=1)
_TEXT |= dict(max_position_embeddings=512, initializer_range=0.05, bos_token_id=None, pad_token_id=None)


def _tokenizer(special, **named):
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(special)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=special[0], pad_token=special[0], **named
    )


def _smolvlm(template):
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    special = ["<end_of_utterance>", "<|im_start|>", "<image>", "<fake_token_around_image>", "<global-img>", *tiles]
    images = transformers.Idefics3ImageProcessor(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    processor = transformers.Idefics3Processor(images, _tokenizer(special), image_seq_len=4, chat_template=template)
    vision = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2)
    config = dict(vision_config=vision | dict(image_size=16, patch_size=4), image_token_id=processor.image_token_id)
    return processor, dict(model_type="llama"), config | dict(pad_token_id=None)


def _qwen(template, family):
    special = ["<|im_end|>", "<|im_start|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    sizes = dict(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1024})
    parts = (
        transformers.Qwen2VLImageProcessor(**sizes),
        _tokenizer(special),
        transformers.Qwen2VLVideoProcessor(**sizes),
    )
    kind = transformers.Qwen2VLProcessor if family == "qwen2_vl" else transformers.Qwen2_5_VLProcessor
    own = dict(hidden_size=32, intermediate_size=48, out_hidden_size=64, window_size=16, fullatt_block_indexes=[1])
    vision = dict(depth=2, num_heads=2, patch_size=4) | (
        dict(embed_dim=32, hidden_size=64) if family == "qwen2_vl" else own
    )
    names = ("vision_start", "vision_end", "image", "video")
    ids = {f"{name}_token_id": 258 + index for index, name in enumerate(names)}
    rope = dict(rope_type="default", rope_theta=100.0, mrope_section=[4, 6, 6])
    return kind(*parts, chat_template=template), dict(rope_parameters=rope), dict(vision_config=vision, **ids)


def _qwen3():
    special = ["<|im_end|>", "<|im_start|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    sizes = dict(patch_size=4, size={"shortest_edge": 64, "longest_edge": 4096})
    images, videos = transformers.Qwen2VLImageProcessor(**sizes), transformers.Qwen3VLVideoProcessor(**sizes)
    names = ("vision_start", "vision_end", "image", "video")
    ids = {f"{name}_token_id": 258 + index for index, name in enumerate(names)}
    return transformers.Qwen3VLProcessor(images, _tokenizer(special), videos), ids


def _gemma3():
    named = dict(boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<image_soft_token>")
    tokenizer = _tokenizer(["<end_of_turn>", "<start_of_turn>"], bos_token="<bos>", extra_special_tokens=named)
    tokenizer.add_tokens(["\n", "\n\n", "\n\n\n", "\n\n\n\n"])  # as in the real vocabulary
    images = transformers.Gemma3ImageProcessor(size={"height": 16, "width": 16})
    ids = dict(image_token_index=tokenizer.image_token_id, mm_tokens_per_image=16)  # more than its window
    return transformers.Gemma3Processor(images, tokenizer, image_seq_length=16), ids


def _gemma4():
    named = dict(boi_token="<|image>", eoi_token="<image|>", image_token="<|image|>")
    named |= dict(boa_token="<|audio>", eoa_token="<audio|>", audio_token="<|audio|>")
    tokenizer = _tokenizer(["<turn|>", "<|turn>", "<|video|>"], bos_token="<bos>", extra_special_tokens=named)
    sizes = dict(patch_size=4, pooling_kernel_size=2, max_soft_tokens=70)
    images, videos = transformers.Gemma4ImageProcessor(**sizes), transformers.Gemma4VideoProcessor(**sizes)
    processor = transformers.Gemma4Processor(transformers.Gemma4AudioFeatureExtractor(), images, tokenizer, videos)
    audio = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, output_proj_dims=16)
    ids = {f"{kind}_token_id": getattr(processor, f"{kind}_token_id") for kind in ("image", "video", "audio")}
    return processor, ids | dict(audio_config=audio)


def _mistral3():
    tokenizer = _tokenizer(["</s>", "[INST]", "[/INST]", "[IMG]", "[IMG_BREAK]", "[IMG_END]"], bos_token="<s>")
    images = transformers.PixtralImageProcessor(size={"longest_edge": 32}, patch_size=4)
    processor = transformers.PixtralProcessor(images, tokenizer, patch_size=4, spatial_merge_size=2)
    return processor, dict(image_token_index=processor.image_token_id)


def _newer(family):
    """Return the processor and the config of one of `NEWER_FAMILIES`, whose language model is that of its case."""
    make, template = {
        "qwen3_vl": (_qwen3, "qwen3_vl"),
        "qwen3_5": (_qwen3, "qwen3_5_nothink"),
        "gemma3": (_gemma3, "gemma3"),
        "gemma4": (_gemma4, "gemma4"),
        "mistral3": (_mistral3, "mistral_medium_3_5"),
    }[family.removesuffix("_moe")]
    processor, settings = make()
    processor.chat_template = (files("trl") / "chat_templates" / f"{template}.jinja").read_text()
    # Mistral's default system message would take thousands of this tokenizer's tokens.
    processor.chat_template = re.sub(r"(?s)(set default_system_message = ).*?%}", r"\1'' %}", processor.chat_template)
    config = copy.deepcopy(CONFIGS[family]) | settings
    tokenizer = processor.tokenizer
    text = config["text_config"]
    text |= dict(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, pad_token_id=tokenizer.pad_token_id)
    config["vision_config"]["patch_size"] = 4
    text["max_position_embeddings"] = 512
    if family == "mistral3":
        text["rope_parameters"]["factor"] = 32.0
    if family == "gemma3":
        config["vision_config"] |= dict(image_size=16, vision_use_head=False)
    if family == "gemma4":
        text |= dict(vocab_size_per_layer_input=len(tokenizer), use_bidirectional_attention="vision")
        config["vision_config"] |= dict(pooling_kernel_size=2, position_embedding_size=64, use_clipped_linears=True)
        config["vision_config"]["default_output_length"] = 70  # the published files have it, and only vLLM reads it
    return processor, transformers.AutoConfig.for_model(family, **config)


def _older(family):
    name = "smolvlm" if family == "idefics3" else "qwen2_5_vl"
    template = (files("trl") / "chat_templates" / f"{name}.jinja").read_text()
    processor, text, rest = _smolvlm(template) if family == "idefics3" else _qwen(template, family)
    text = _TEXT | text | dict(vocab_size=len(processor.tokenizer), eos_token_id=processor.tokenizer.eos_token_id)
    return processor, transformers.AutoConfig.for_model(family, text_config=text, **rest)


def save_tiny_vlm(folder, family):
    torch.manual_seed(0)
    processor, config = _newer(family) if family in NEWER_FAMILIES else _older(family)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for weight in model.parameters():  # or the images, and a mix-up of norms, would hardly matter
        weight.data += 0.05 * torch.randn_like(weight)
    if family == "gemma4":
        lower_gains(model)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def load_plain_vlm(folder, **settings):
    options = dict(dtype=torch.float32, attn_implementation="eager")
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, **options)
    return model.eval(), transformers.AutoProcessor.from_pretrained(folder, **settings)


def picture(seed, width=24, height=16):
    from PIL import Image

    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def chat(*parts):
    """A user's message of texts, pictures, and lists of them for videos."""
    kinds = [{str: "text", list: "video"}.get(type(part), "image") for part in parts]
    return [{"role": "user", "content": [{"type": k, k: part} for k, part in zip(kinds, parts, strict=True)]}]


def chats(family):
    """Of one length with other pictures, with several, with one twice, with none, and with videos."""
    first, second, video = picture(0), picture(1), [picture(seed, 16, 24) for seed in range(2, 8)]
    parts = [(first, "a?"), (second, "a?"), ("b ", first, " and ", picture(9, 16, 32), "?"), (first, first), ("none",)]
    takes_video = family not in ("idefics3", "gemma3", "mistral3")
    return [chat(*own) for own in parts + [(video, "c?"), (second, video[:2], "d")] * takes_video]


def template_of(folder, **settings):
    processor = Recipe(folder, processor_kwargs=settings, form="images").processor()
    return Template(prepare_tokenizer(PolicyConfig(model_name=folder), folder)[0], processor)


def our_tokens(template, messages):
    marked = to_messages(MediaReader(MediaConfig(), "a test").with_markers(messages), "user", "a test")
    return list(PromptRenderer(template, 500, DataConfig()).prompt(marked, None))


def plain_logits(plain, messages, response, **settings):
    """From which each token of the response is drawn."""
    model, processor = plain
    parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
    images, videos = ([part[kind] for part in parts if part["type"] == kind] for kind in ("image", "video"))
    facts = [dict(fps=FPS, total_num_frames=len(v), frames_indices=list(range(len(v)))) for v in videos]
    media = {"images": images} if images else {}
    media |= {"videos": videos, "video_metadata": facts, "do_sample_frames": False} if videos else {}
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = dict(processor(text=[text], return_tensors="pt", add_special_tokens=False, **media, **settings))
    more, start = torch.tensor([list(response)])[:, :-1], inputs["input_ids"].shape[1]
    tails = dict(input_ids=more, attention_mask=more * 0 + 1, mm_token_type_ids=more * 0, token_type_ids=more * 0)
    for name, tail in tails.items():
        inputs |= {name: torch.cat([inputs[name], tail], 1)} if name in inputs else {}
    model.base_model.rope_deltas = None  # Qwen keeps those of the call before
    return model(**inputs).logits[0, start - 1 :]


def plain_vlm_logprobs(plain, messages, response, temperature=1.0, **settings):
    logits = plain_logits(plain, messages, response, **settings)
    return (logits / temperature).log_softmax(-1)[range(len(response)), response]
