"""Tiny vision-language models with their real processors and templates, and what plain transformers makes of a chat."""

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

FAMILIES = ("idefics3", "qwen2_5_vl")  # SmolVLM is of the first
FPS = 2.0
_TEXT = dict(hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=1)
_TEXT |= dict(max_position_embeddings=512, initializer_range=0.05, bos_token_id=None, pad_token_id=None)


def _tokenizer(special):
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(special)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=special[0], pad_token=special[0])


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


def save_tiny_vlm(folder, family):
    torch.manual_seed(0)
    name = "smolvlm" if family == "idefics3" else "qwen2_5_vl"
    template = (files("trl") / "chat_templates" / f"{name}.jinja").read_text()
    processor, text, rest = _smolvlm(template) if family == "idefics3" else _qwen(template, family)
    text = _TEXT | text | dict(vocab_size=len(processor.tokenizer), eos_token_id=processor.tokenizer.eos_token_id)
    config = transformers.AutoConfig.for_model(family, text_config=text, **rest)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for weight in model.parameters():  # or the images, and a mix-up of norms, would hardly matter
        weight.data += 0.05 * torch.randn_like(weight)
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
    parts = [(first, "a?"), (second, "a?"), ("b", first, "and", picture(9, 16, 32), "?"), (first, first), ("none",)]
    return [chat(*own) for own in parts + [(video, "c?"), (second, video[:2], "d")] * (family != "idefics3")]


def template_of(folder):
    processor = Recipe(folder).processor()
    return Template(prepare_tokenizer(PolicyConfig(model_name=folder), folder, processor)[0], processor)


def our_tokens(template, messages):
    marked = to_messages(MediaReader(MediaConfig(), "a test").with_markers(messages), "user", "a test")
    return list(PromptRenderer(template, 500, DataConfig()).prompt(marked, None))


def plain_logits(plain, messages, response):
    """From which each token of the response is drawn."""
    model, processor = plain
    parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
    images, videos = ([part[kind] for part in parts if part["type"] == kind] for kind in ("image", "video"))
    facts = [dict(fps=FPS, total_num_frames=len(v), frames_indices=list(range(len(v)))) for v in videos]
    media = {"images": images} if images else {}
    media |= {"videos": videos, "video_metadata": facts, "do_sample_frames": False} if videos else {}
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = dict(processor(text=[text], return_tensors="pt", add_special_tokens=False, **media))
    more, start = torch.tensor([list(response)])[:, :-1], inputs["input_ids"].shape[1]
    for name, tail in [("input_ids", more), ("attention_mask", more * 0 + 1), ("mm_token_type_ids", more * 0)]:
        inputs |= {name: torch.cat([inputs[name], tail], 1)} if name in inputs else {}
    model.base_model.rope_deltas = None  # Qwen keeps those of the call before
    return model(**inputs).logits[0, start - 1 :]


def plain_vlm_logprobs(plain, messages, response, temperature=1.0):
    return (plain_logits(plain, messages, response) / temperature).log_softmax(-1)[range(len(response)), response]
