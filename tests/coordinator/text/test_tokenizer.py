"""The tokenizer against transformers, on published files and on trained ones of other shapes."""

import json
import os
import random
import shutil
import subprocess
import unicodedata
from pathlib import Path

import pytest
from support.tool_formats import REPOSITORIES, text_files
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as pre
from tokenizers.trainers import BpeTrainer
from transformers import AutoTokenizer, PreTrainedTokenizerFast

ROOT = Path(__file__).parents[3]
BUILD = Path(os.environ.get("LONGLEAF_BUILD", ROOT / "build"))
PROBE = BUILD / "tests/coordinator/text/tokenizer_probe"

LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
QWEN3_5_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}|"
    r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SAMPLES = [
    "",
    " ",
    "Hello, world! It's 2024; they'LL pay $1,234.56 or  7.",
    "  two spaces, a\ttab\r\nand lines\n\n\n  end  ",
    "def f(x):\n    return {'a': x ** 2}  # 100%\n",
    "Größe naïve cafe\u0301 A\u030a \u212b ſ 'ſ İstanbul ǅ ﬁ a\u0307\u0323",
    "Привет, мир. Γειά σου. مرحبا ١٢٣ שלום नमस्ते १२३ สวัสดี",
    "你好，世界。こんにちは 한국어 \u1112\u1161\u11ab ½ ² Ⅷ",
    "👩‍👩‍👧 🇳🇴 🙂🙂 \ufffd \ufeff \U0010ffff",
    "a\u00a0b\u2003c\u180e\u180e d\u2028e\x85f\x1c\x1c g\x00h\x0b\u3000 \u200b",
    "▁ ▁▁a▁ <0x41> Ġ",
]
FRAGMENTS = [
    *("<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|im_", "<s", "<new>", "<pad>"),
    *("<left>", "<right>", "solo", "café", "cafe\u0301", "<a>", "<a><b>"),
    *(" ", " ", "  ", "\n", "\t", "\r\n", "_", "'s", "42", "the", " the"),
    *" ".join(SAMPLES).split(" "),
]
# The libraries on the two sides know different versions of Unicode, and agree on the older part.
CHARACTERS = [
    chr(point)
    for point in range(0x20000)
    if unicodedata.ucd_3_2_0.category(chr(point)) not in ("Cn", "Cs", "Co")
]


def random_texts(seed, count):
    rng = random.Random(seed)

    def piece():
        if rng.random() < 0.8:
            return rng.choice(FRAGMENTS)
        return rng.choice(CHARACTERS[: rng.choice([256, 1500, 9000, None])])

    return ["".join(piece() for _ in range(rng.randint(1, 25))) for _ in range(count)]


def run_probe(folder, commands):
    lines = "".join(f"{command}\n" for command in commands)
    return subprocess.run([PROBE, folder], input=lines, capture_output=True, text=True, timeout=60)


def ask(folder, commands):
    result = run_probe(folder, commands)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def encode(folder, texts, add_special):
    lines = ask(folder, [f"encode {add_special:d} {text.encode().hex()}" for text in texts])
    return [[int(word) for word in line.split()] for line in lines]


def decode(folder, rows, skip_special):
    lines = ask(folder, [f"decode {skip_special:d} {' '.join(map(str, ids))}" for ids in rows])
    return [bytes.fromhex(line).decode() for line in lines]


def train(folder, normalizer, splitter, decoder, *, config=None, model_type="llama", **options):
    """Saves a small tokenizer with a BOS and with added tokens of every kind."""
    on_bytes = isinstance(decoder, decoders.ByteLevel)
    tokenizer = Tokenizer(models.BPE(**options))
    tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.decoder = normalizer, splitter, decoder
    trainer = BpeTrainer(
        vocab_size=900,
        special_tokens=["<unk>", "<s>", "</s>", "<|endoftext|>"],
        initial_alphabet=pre.ByteLevel.alphabet() if on_bytes else [],
        limit_alphabet=256 if on_bytes else 150,
        show_progress=False,
    )
    tokenizer.train_from_iterator(random_texts(seed=1, count=500), trainer)

    data = json.loads(tokenizer.to_str())
    vocab = data["model"]["vocab"]
    if options.get("byte_fallback"):
        for byte in range(256):
            vocab.setdefault(f"<0x{byte:02X}>", len(vocab))
    if options.get("ignore_merges"):
        del data["model"]["merges"][-200:]  # Leaves tokens that only a whole word reaches.
    tokenizer = Tokenizer.from_str(json.dumps(data))
    bos = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.post_processor = (
        processors.Sequence([processors.ByteLevel(), bos]) if on_bytes else bos
    )
    tokenizer.add_tokens(
        [
            AddedToken("<left>", lstrip=True, normalized=False),
            AddedToken("<right>", rstrip=True, normalized=False, special=True),
            AddedToken("solo", single_word=True, normalized=False),
            AddedToken("<a>", normalized=False),
            AddedToken("<a><b>", normalized=False),
        ]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", **(config or {})}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))


def byte_level(*steps, normalizer=None, prefix=False, regex=False):
    last = pre.ByteLevel(add_prefix_space=prefix, use_regex=regex)
    return normalizer, pre.Sequence([*steps, last]), decoders.ByteLevel()


def sentencepiece(splitter=None):
    spaces = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    return None if splitter else spaces, splitter, decoder


def metaspace(scheme, split=False):
    return sentencepiece(pre.Metaspace(prepend_scheme=scheme, split=split))


def by_case(suffix, number):
    """The words of o200k and of Mistral's tekken."""
    lead = r"[^\r\n\p{L}\p{N}]?"
    words = [f"{lead}{UPPER}*{LOWER}+{suffix}", f"{lead}{UPPER}+{LOWER}*{suffix}", number]
    words.append(r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+")
    return byte_level(pre.Split(Regex("|".join(words)), "isolated"))


def gemma():
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    splitter = pre.Split(" ", "merged_with_previous")
    return normalizers.Replace(" ", "▁"), splitter, decoders.Sequence(steps)


def llama_class(**config):
    return {**FALLBACK, "config": {"tokenizer_class": "LlamaTokenizer", **config}}


WORDS = pre.Split(Regex(LLAMA3_WORDS), "isolated")
FALLBACK = {"byte_fallback": True, "unk_token": "<unk>", "fuse_unk": True}
GEMMA_CONFIG = {"tokenizer_class": "GemmaTokenizer", "add_bos_token": True, "pad_token": "<pad>"}
SHAPES = {
    "digits": (byte_level(pre.Digits(individual_digits=True), regex=True), {}),
    "numbers": (byte_level(pre.Digits(), prefix=True, regex=True), {}),
    "llama3": (byte_level(WORDS), {"ignore_merges": True}),
    "llama3-misnamed": (byte_level(WORDS), {"config": {"tokenizer_class": "LlamaTokenizerFast"}}),
    "inverted": (byte_level(pre.Split(Regex(r"\S+|\n"), "removed", invert=True)), {}),
    "nfkd": (byte_level(pre.Split("_", "removed"), normalizer=normalizers.NFKD()), {}),
    "qwen2": (byte_level(WORDS, normalizer=normalizers.NFC()), {"model_type": "qwen2"}),
    "qwen3": (
        byte_level(WORDS, normalizer=normalizers.NFC()),
        {"model_type": "qwen3", "config": {"tokenizer_class": "Qwen2Tokenizer"}},
    ),
    "qwen3.5": (byte_level(pre.Split(Regex(QWEN3_5_WORDS), "isolated")), {}),
    "o200k": (by_case("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", r"\p{N}{1,3}"), {"ignore_merges": True}),
    "tekken": (by_case("", r"\p{N}"), {"ignore_merges": True}),
    "merged": (byte_level(pre.Split(" ", "merged_with_previous")), {}),
    "gemma": (gemma(), {**FALLBACK, "config": GEMMA_CONFIG}),
    "prepend": (sentencepiece(), FALLBACK),
    "llama2": (sentencepiece(), llama_class(add_bos_token=False, add_eos_token=True)),
    "llama2-legacy": (sentencepiece(), llama_class(legacy=True)),
    "llama2-no-prefix": (sentencepiece(), llama_class(add_prefix_space=False)),
    "mistral": (metaspace("first"), {**llama_class(legacy=True), "model_type": "mistral"}),
    "metaspace-split": (metaspace("always", split=True), FALLBACK),
    "metaspace-never": (metaspace("never"), {**FALLBACK, "config": {"pad_token": "<pad>"}}),
    "unknown": (
        (normalizers.NFKC(), pre.Metaspace(), decoders.Metaspace()),
        {"unk_token": "<unk>", "fuse_unk": True},
    ),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {}

    def get(shape):
        if shape not in made and shape in REPOSITORIES:
            made[shape] = text_files(shape)
        elif shape not in made:
            made[shape] = tmp_path_factory.mktemp(shape)
            steps, options = SHAPES[shape]
            train(made[shape], *steps, **options)
        return made[shape]

    return get


def edited(source, target, edit):
    shutil.copytree(source, target, dirs_exist_ok=True)
    data = json.loads((target / "tokenizer.json").read_text())
    edit(data)
    (target / "tokenizer.json").write_text(json.dumps(data))
    return target


def load_judge(folder):
    """A byte-level file counts as written, where AutoTokenizer would put its own steps in."""
    on_bytes = json.loads((folder / "tokenizer.json").read_text())["decoder"]["type"] == "ByteLevel"
    return (PreTrainedTokenizerFast if on_bytes else AutoTokenizer).from_pretrained(folder)


def assert_matches_transformers(folder):
    judge = load_judge(folder)
    texts = SAMPLES + random_texts(seed=2, count=600)
    for flag in (False, True):
        expected = judge(texts, add_special_tokens=flag)["input_ids"]
        for text, ours, theirs in zip(texts, encode(folder, texts, flag), expected, strict=True):
            assert ours == theirs, ascii(text)
        for ids, ours in zip(expected, decode(folder, expected, flag), strict=True):
            assert ours == judge.decode(ids, skip_special_tokens=flag), ids


@pytest.mark.parametrize("shape", [*REPOSITORIES, *SHAPES])
def test_matches_transformers(folders, shape):
    assert_matches_transformers(folders(shape))


@pytest.mark.parametrize("shape", ["smollm2", "qwen2", "qwen3", "llama3-misnamed"])
def test_a_byte_level_file_keeps_its_own_steps(folders, shape):
    judge = Tokenizer.from_file(str(folders(shape) / "tokenizer.json"))
    texts = ["Steps:\n\n1. Mix", *SAMPLES, *random_texts(seed=6, count=300)]
    assert encode(folders(shape), texts, True) == [row.ids for row in judge.encode_batch(texts)]


def test_merges_as_strings(folders, tmp_path):
    def join(data):
        data["model"]["merges"] = [" ".join(pair) for pair in data["model"]["merges"]]

    assert_matches_transformers(edited(folders("llama3"), tmp_path, join))


@pytest.mark.parametrize("shape", ["qwen3", "prepend"])
def test_normalized_added_tokens(folders, tmp_path, shape):
    judge = Tokenizer.from_file(str(folders(shape) / "tokenizer.json"))
    judge.add_tokens([AddedToken(text, normalized=True) for text in ("e\u0301 ", "<new>")])
    judge.save(str(tmp_path / "tokenizer.json"))
    texts = random_texts(seed=3, count=600)
    assert encode(tmp_path, texts, True) == [row.ids for row in judge.encode_batch(texts)]


def test_tokens_added_by_the_config(folders, tmp_path):
    shutil.copytree(folders("llama3"), tmp_path, dirs_exist_ok=True)
    size = Tokenizer.from_file(str(tmp_path / "tokenizer.json")).get_vocab_size()
    config = json.loads((tmp_path / "tokenizer_config.json").read_text())
    config["added_tokens_decoder"] = {size: {"content": "<new>", "special": True, "rstrip": True}}
    config["additional_special_tokens"] = ["<|im_end|>"]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    assert_matches_transformers(tmp_path)


def test_random_ids_decode_like_transformers(folders):
    """These cut characters apart, and some lie past the vocabulary."""
    judge = Tokenizer.from_file(str(folders("smollm2") / "tokenizer.json"))
    rng = random.Random(4)
    rows = [rng.choices(range(rng.choice([260, 60_000])), k=12) for _ in range(2000)]
    assert decode(folders("smollm2"), rows, False) == judge.decode_batch(rows, False)


@pytest.mark.parametrize("shape", ["smollm2", "qwen3", "llama2", "o200k", "gemma"])
def test_long_runs(folders, shape):
    judge = load_judge(folders(shape))
    for unit in ("a", " ", "\n", "1", " \n", "\u0301\u0323"):
        text = unit * (131_072 // len(unit)) + "x"
        ids, seconds = ask(folders(shape), [f"encode 0 {text.encode().hex()}", "time"])
        assert list(map(int, ids.split())) == judge.encode(text, add_special_tokens=False)
        assert float(seconds) < 2, ascii(unit)


@pytest.mark.parametrize("shape", ["smollm2", "qwen3", "llama2"])
def test_a_million_tokens(folders, shape):
    words = (ROOT / "LICENSE").read_text().split()
    text = " ".join(random.Random(5).choices(words, k=1_000_000 if shape == "smollm2" else 300_000))
    ids, seconds = ask(folders(shape), [f"encode 0 {text.encode().hex()}", "time"])
    assert ids.count(" ") > 1_000_000
    assert float(seconds) < 2


def set_key(section, **values):
    return lambda data: data.update({section: {**(data[section] or {}), **values}})


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (set_key("model", type="Unigram"), "Unigram"),
        (set_key("model", dropout=0.1), "dropout"),
        (set_key("model", end_of_word_suffix="</w>"), "end_of_word_suffix"),
        (set_key("model", merges=[["no", "such"]]), "nosuch"),
        (set_key("model", vocab={"a": 2**40}), "whole number below"),
        (set_key("model", vocab={"a": 1, "b": 1}), "two tokens"),
        (set_key("model", vocab=[]), "model"),
        (set_key("normalizer", type="Precompiled"), "Precompiled"),
        (set_key("pre_tokenizer", type="Whitespace"), "Whitespace"),
        (set_key("pre_tokenizer", type="Split", behavior="Contiguous"), "Contiguous"),
        (
            set_key("pre_tokenizer", type="Split", behavior="Isolated", pattern={"Regex": "("}),
            "regular expression",
        ),
        (set_key("post_processor", type="BertProcessing"), "BertProcessing"),
        (set_key("decoder", type="WordPiece"), "WordPiece"),
        (lambda data: data.pop("model"), "model"),
    ],
)
def test_refuses_by_name(folders, tmp_path, edit, named):
    result = run_probe(edited(folders("llama3"), tmp_path, edit), [])
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert named in line.split("tokenizer.json: ")[1]


def test_missing_cut_and_resaved_files(folders, tmp_path):
    assert "tokenizer.json is missing" in run_probe(tmp_path, []).stderr
    whole = (folders("llama3") / "tokenizer.json").read_bytes()
    (tmp_path / "tokenizer.json").write_bytes(whole[:5000])
    assert "invalid JSON" in run_probe(tmp_path, []).stderr
    (tmp_path / "tokenizer.json").write_bytes(b"\xef\xbb\xbf" + whole.replace(b"\n", b"\r\n"))
    assert encode(tmp_path, SAMPLES, True) == encode(folders("llama3"), SAMPLES, True)
