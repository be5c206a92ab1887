"""Decoding by table gives exactly the tokenizer's text."""

import copy

import numpy as np
import transformers

from nemo_rl.data.byte_table import ByteTable
from nemo_rl.data.template import Template
from tests.support.models import tiny_tokenizer
from tests.support.scripted import byte_template


def test_broken_characters_added_tokens_and_unknown_ids_decode_as_the_tokenizer_does():
    tokenizer = copy.deepcopy(byte_template().tokenizer)
    tokenizer.add_tokens(["two words", "café", "été \N{SNOWMAN}", "\n\n"])
    template = Template(tokenizer)
    assert ByteTable.of(tokenizer)
    random_tokens = np.random.default_rng(0).integers(len(tokenizer) + 5, size=20_000).tolist()
    text_tokens = template.encode(["a \N{SNOWMAN} 🙂 naïve <|im_end|>\n" * 40])[0]
    for tokens in (random_tokens, text_tokens):
        assert template.decode(tokens) == tokenizer.decode(tokens)
        assert template.decode(tokens, special_tokens=False) == tokenizer.decode(tokens, skip_special_tokens=True)


def test_a_tokenizer_whose_clean_up_is_ignored_has_a_table_as_llama_3s_does():
    backend = byte_template().tokenizer.backend_tokenizer
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, clean_up_tokenization_spaces=True)
    tokens = tokenizer.encode("it 's so . do n't !")
    assert ByteTable.of(tokenizer).decode(np.array(tokens)) == tokenizer.decode(tokens)


def test_a_tokenizer_that_does_more_has_no_table():
    class Shouting(transformers.PreTrainedTokenizerFast):
        def _decode(self, *args, **options):
            return super()._decode(*args, **options).upper()

    backend = byte_template().tokenizer.backend_tokenizer
    cleaning = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        clean_up_tokenization_spaces=True,
        clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output=True,
    )
    for tokenizer in (Shouting(tokenizer_object=backend), cleaning, tiny_tokenizer()):
        assert ByteTable.of(tokenizer) is None
