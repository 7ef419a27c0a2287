"""Builds BERT tokenizers, and imports and saves tokenizers in the format of transformers."""

import hashlib
import json
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from bertmill.data.vocab.hf_settings import apply_hf_settings, find_roberta_settings
from bertmill.data.vocab.template import BERT_TEMPLATE, ROBERTA_TEMPLATE, InputTemplate, resolve_template
from bertmill.runtime.errors import UserError
from bertmill.storage.atomic import read_json, write_json

# Every file that `list_tokenizer_files` can select as the vocabulary of a directory.
VOCABULARY_FILE_NAMES = ("tokenizer.json", "vocab.txt", "vocab.json", "merges.txt")
END_OF_WORD_SUFFIX = "</w>"
# The Unicode blocks of Chinese and Japanese, which put no spaces between words, begin at this code point.
_FIRST_CJK_CHARACTER = "\u2e80"


def build_bert_tokenizer(
    tokens: list[str], normalizer: normalizers.Normalizer, kind: str = "wordpiece", merges: list | None = None
) -> Tokenizer:
    """Return a tokenizer for `tokens` with BERT's pre-tokenizer and its [CLS] and [SEP] template.

    `kind` is "wordpiece", "bpe" or "word". Only "bpe" uses `merges`.
    """
    token_to_id = {token: token_id for token_id, token in enumerate(tokens)}
    unk_token = BERT_TEMPLATE.unk_token
    if kind == "bpe":
        model = models.BPE(token_to_id, merges, unk_token=unk_token, end_of_word_suffix=END_OF_WORD_SUFFIX)
        tokenizer = Tokenizer(model)
    elif kind == "word":
        tokenizer = Tokenizer(models.WordLevel(token_to_id, unk_token=unk_token))
    else:
        tokenizer = Tokenizer(models.WordPiece(token_to_id, unk_token=unk_token))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = BERT_TEMPLATE.build_post_processor(tokenizer)
    tokenizer.decoder = decoders.BPEDecoder(END_OF_WORD_SUFFIX) if kind == "bpe" else decoders.WordPiece()
    tokenizer.add_special_tokens(BERT_TEMPLATE.special_tokens)
    return tokenizer


def list_tokenizer_files(tokenizer_path: Path) -> list[Path]:
    """Return the vocabulary file at `tokenizer_path`, followed by the files that complete it.

    Those are the tokenizer_config.json of a vocab.txt, and the merges.txt of a vocab.json.
    """
    if tokenizer_path.is_file():
        if tokenizer_path.name == "vocab.json":
            return [tokenizer_path, *tokenizer_path.parent.glob("merges.txt")]
        return [tokenizer_path]
    if (tokenizer_path / "tokenizer.json").exists():
        return [tokenizer_path / "tokenizer.json"]
    if (tokenizer_path / "vocab.txt").exists():
        return [tokenizer_path / "vocab.txt", *tokenizer_path.glob("tokenizer_config.json")]
    if (tokenizer_path / "vocab.json").exists() and (tokenizer_path / "merges.txt").exists():
        return [tokenizer_path / "vocab.json", tokenizer_path / "merges.txt"]
    raise UserError(
        f"{tokenizer_path} contains no vocabulary: expected tokenizer.json or vocab.txt, or vocab.json with "
        "merges.txt. For a SentencePiece model, `save_pretrained` in transformers writes a tokenizer.json."
    )


def import_tokenizer(tokenizer_path: Path, template: InputTemplate = BERT_TEMPLATE) -> Tokenizer:
    """Load the tokenizer at `tokenizer_path`: a tokenizer.json, a vocab.txt, a vocab.json, or their directory.

    A directory gives the same token ids as in transformers, or raises a UserError. `template` is that of the model
    family; see `resolve_template`.
    """
    return _load_tokenizer(tokenizer_path, template)[0]


def compute_tokenizer_digests(tokenizer_path: Path) -> list[str]:
    """Return SHA-256 digests that identify the result of `import_tokenizer`."""
    contents = [path.read_bytes() for path in list_tokenizer_files(tokenizer_path)]
    tokenizer, is_modified = _load_tokenizer(tokenizer_path, BERT_TEMPLATE)
    # Stored artifacts are named by the digests of the files alone, so another is added only where it is needed.
    if is_modified:
        contents.append(tokenizer.to_str().encode())
    return [hashlib.sha256(content).hexdigest() for content in contents]


def _load_tokenizer(tokenizer_path: Path, template: InputTemplate) -> tuple[Tokenizer, bool]:
    """Return the tokenizer at `tokenizer_path`, and whether `apply_hf_settings` modified it."""
    vocabulary_path, *other_paths = list_tokenizer_files(tokenizer_path)
    try:
        if vocabulary_path.suffix.lower() != ".json":
            tokenizer_config = read_json(other_paths[0]) if other_paths else {}
            base_tokenizer = _load_vocab_txt(vocabulary_path, tokenizer_config)
        elif other_paths:
            base_tokenizer = _load_vocab_json(vocabulary_path, merges_path=other_paths[0])
        else:
            base_tokenizer = Tokenizer.from_file(str(vocabulary_path))
        base_tokenizer.no_truncation()
        base_tokenizer.no_padding()
        template = resolve_template(base_tokenizer, template)
        tokenizer = base_tokenizer
        if tokenizer_path.is_dir():
            tokenizer = apply_hf_settings(base_tokenizer, tokenizer_path, template)
        # Training inputs follow `template`, so the exported tokenizer must produce the same layout and token types.
        tokenizer.post_processor = template.build_post_processor(tokenizer)
    except UserError:
        raise
    except Exception as error:  # `tokenizers` raises the base class Exception.
        raise UserError(f"{vocabulary_path} is not a BERT vocabulary: {error}") from None
    return tokenizer, tokenizer is not base_tokenizer


def _load_vocab_json(path: Path, merges_path: Path) -> Tokenizer:
    """Load the byte-level BPE vocabulary of RoBERTa at `path`."""
    token_to_id = json.loads(path.read_bytes())
    _check_special_tokens(ROBERTA_TEMPLATE, list(token_to_id))
    lines = merges_path.read_text("utf-8-sig").split("\n")
    merges: list[Any] = [tuple(line.split()) for line in lines if line.strip() and not line.startswith("#version")]
    tokenizer = Tokenizer(models.BPE(token_to_id, merges, continuing_subword_prefix="", end_of_word_suffix=""))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    # <mask> replaces a token that includes its leading space, so it absorbs that space.
    tokenizer.add_special_tokens(
        [
            AddedToken(token, lstrip=token == ROBERTA_TEMPLATE.mask_token, special=True)
            for token in ROBERTA_TEMPLATE.special_tokens
        ]
    )
    return tokenizer


def _load_vocab_txt(path: Path, tokenizer_config: dict[str, Any]) -> Tokenizer:
    """Load the WordPiece vocabulary at `path`. Options that `tokenizer_config` omits are inferred from the tokens."""
    # str.splitlines would also split at U+2028, which can be a token.
    tokens = path.read_text("utf-8-sig").rstrip("\n").split("\n")
    _check_special_tokens(BERT_TEMPLATE, tokens)
    is_cased = any(token.isascii() and token.isalpha() and not token.islower() for token in tokens)
    has_accents = "é" in tokens or "が" in tokens
    normalizer = normalizers.BertNormalizer(
        lowercase=tokenizer_config.get("do_lower_case", not is_cased),
        strip_accents=tokenizer_config.get("strip_accents", False if has_accents else None),
        handle_chinese_chars=tokenizer_config.get("tokenize_chinese_chars", True),
    )
    return build_bert_tokenizer(tokens, normalizer)


def _check_special_tokens(template: InputTemplate, tokens: list[str]) -> None:
    missing_tokens = [token for token in template.special_tokens if token not in tokens]
    if missing_tokens:
        raise ValueError(f"it is missing {', '.join(missing_tokens)}.")


def list_tokens(tokenizer: Tokenizer) -> list[str]:
    """Return the tokens of `tokenizer` in the order of their ids.

    A duplicate line in a vocab.txt leaves an id without a token. That id gets a placeholder that no text produces.
    """
    id_to_token = {token_id: token for token, token_id in tokenizer.get_vocab().items()}
    return [id_to_token.get(token_id) or f"[unused_{token_id}]" for token_id in range(max(id_to_token) + 1)]


def has_bert_pre_tokenization(tokenizer: Tokenizer) -> bool:
    """Return whether `tokenizer` normalizes text and splits it into words as BERT does."""
    return (
        isinstance(tokenizer.normalizer, normalizers.BertNormalizer)
        and tokenizer.normalizer.clean_text
        and isinstance(tokenizer.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
    )


def is_byte_level(tokenizer: Tokenizer) -> bool:
    """Return whether `tokenizer` is byte-level BPE, like those of RoBERTa and the published ModernBERT.

    In such a tokenizer, the first token of a word includes the preceding space.
    """
    return isinstance(tokenizer.pre_tokenizer, pre_tokenizers.ByteLevel)


def has_xlm_roberta_pre_tokenization(tokenizer: Tokenizer) -> bool:
    """Return whether `tokenizer` normalizes text, splits it at whitespace and prefixes each word as XLM-R does."""
    if not isinstance(tokenizer.pre_tokenizer, pre_tokenizers.Sequence):
        return False
    steps = json.loads(tokenizer.pre_tokenizer.__getstate__())["pretokenizers"]
    return (
        [step["type"] for step in steps] == ["WhitespaceSplit", "Metaspace"]
        and steps[1]["prepend_scheme"] == "always"
        and isinstance(tokenizer.normalizer, normalizers.Precompiled | None)
    )


def add_prefix_space(tokenizer: Tokenizer, words: list[str]) -> list[str]:
    """Restore the space before each of `words`, which were split from a sentence.

    The space changes the token ids only if `tokenizer` is byte-level. With RoBERTa's template every word gets one, as
    with `is_split_into_words` in transformers. With ModernBERT's, a CJK word gets none.
    """
    if not is_byte_level(tokenizer):
        return words
    skips_cjk = resolve_template(tokenizer).has_bert_tokens
    return [word if not word or (skips_cjk and word[0] >= _FIRST_CJK_CHARACTER) else f" {word}" for word in words]


def save_tokenizer(
    tokenizer: Tokenizer, directory: Path, template: InputTemplate = BERT_TEMPLATE, model_max_length: int | None = None
) -> None:
    """Write tokenizer.json, tokenizer_config.json and, with BERT's special tokens, vocab.txt, for AutoTokenizer.

    `template` is that of the model family; see `resolve_template`.
    """
    template = resolve_template(tokenizer, template)
    serialized = tokenizer.to_str()
    (directory / "tokenizer.json").write_text(serialized, "utf-8")
    if template.has_bert_tokens:
        vocabulary_text = "".join(f"{token}\n" for token in list_tokens(tokenizer))
        (directory / "vocab.txt").write_text(vocabulary_text, "utf-8", newline="")

    tokenizer_config: dict[str, Any] = {**template.special_tokens_map, "model_input_names": template.model_input_names}
    if not template.has_bert_tokens:
        tokenizer_config |= {"bos_token": template.cls_token, "eos_token": template.sep_token}
        tokenizer_config["tokenizer_class"] = "PreTrainedTokenizerFast"
        if is_byte_level(tokenizer):
            # transformers 4 overwrites the value in tokenizer.json with this option.
            tokenizer_config["add_prefix_space"] = tokenizer.pre_tokenizer.add_prefix_space
        tokenizer_config |= find_roberta_settings(json.loads(serialized))
    elif has_bert_pre_tokenization(tokenizer) and isinstance(tokenizer.model, models.WordPiece):
        # transformers rebuilds a BertTokenizer from these options, not from tokenizer.json, so each one is explicit.
        tokenizer_config["tokenizer_class"] = "BertTokenizer"
        tokenizer_config["do_lower_case"] = tokenizer.normalizer.lowercase
        tokenizer_config["strip_accents"] = tokenizer.normalizer.strip_accents
        tokenizer_config["tokenize_chinese_chars"] = tokenizer.normalizer.handle_chinese_chars
    else:
        tokenizer_config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if model_max_length:
        tokenizer_config["model_max_length"] = model_max_length
    write_json(directory / "tokenizer_config.json", tokenizer_config)
