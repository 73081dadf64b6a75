"""A tiny byte-level tokenizer and chat template. The id of a byte is its value."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

SPECIAL_TOKENS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
BOS, EOS, TURN_START, TURN_END = range(256, 260)
MERGES = [(first, second) for first in " tahs" for second in "aehinost"]
SIZE = 256 + len(SPECIAL_TOKENS) + len(MERGES)

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ opening }}{% endif %}"
)


def spell(data):
    """Bytes as a byte-level vocabulary writes them."""
    unprintable = [*range(33), *range(127, 161), 173]
    return "".join(chr(256 + unprintable.index(b) if b in unprintable else b) for b in data)


def write_tokenizer(folder, template=TEMPLATE, pieces=(), special=()):
    """`pieces` are further byte strings, with ids from SIZE on, which encoding never gives.
    `special` are further special tokens, which follow them."""
    merges = [(spell(first.encode()), spell(second.encode())) for first, second in MERGES]
    names = [spell([byte]) for byte in range(256)] + SPECIAL_TOKENS
    names += [*map("".join, merges), *map(spell, pieces)]
    tokenizer = Tokenizer(models.BPE({name: id for id, name in enumerate(names)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([*SPECIAL_TOKENS, *special])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BOS)]
    )
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=template
    ).save_pretrained(folder)
