"""The settings that transformers applies on top of a tokenizer.json or a vocab.txt when it loads a directory."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from bertmill.config.registry import NATIVE_MODEL_TYPE
from bertmill.data.vocab.template import BERT_TEMPLATE, ROBERTA_TEMPLATE, InputTemplate
from bertmill.runtime.errors import UserError
from bertmill.storage.atomic import read_json

SETTINGS_FILE_NAMES = ("config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")

# These classes are aliases of BertTokenizer, which takes only the tokens from the vocabulary file.
_BERT_CLASSES = frozenset(
    f"{prefix}Tokenizer{suffix}"
    for prefix in ("Bert", "ConvBert", "DistilBert", "Electra", "MobileBert", "SqueezeBert")
    for suffix in ("", "Fast")
)
ROBERTA_CLASS = "RobertaTokenizer"
XLM_ROBERTA_CLASS = "XLMRobertaTokenizer"
# These classes also take only the tokens from the file. The values are the types of their models.
_MODEL_TYPE_BY_ROBERTA_CLASS = {ROBERTA_CLASS: "BPE", XLM_ROBERTA_CLASS: "Unigram"}
# These classes use tokenizer.json as it is.
_GENERIC_CLASSES = frozenset(["PreTrainedTokenizerFast", "TokenizersBackend"])
# If no file names a class, the model type implies one.
_BERT_MODEL_TYPES = frozenset(["bert", "convbert", "distilbert", "electra", "ernie", "mobilebert", "squeezebert"])
_ROBERTA_MODEL_TYPES = {"roberta": ROBERTA_CLASS, "xlm-roberta": XLM_ROBERTA_CLASS}
_GENERIC_MODEL_TYPES = frozenset(["modernbert", NATIVE_MODEL_TYPE])
_MAX_WORD_CHARACTERS = 100
_XLM_ROBERTA_UNK_ID = 3

JsonObject = dict[str, Any]


def apply_hf_settings(tokenizer: Tokenizer, directory: Path, template: InputTemplate) -> Tokenizer:
    """Return a tokenizer with the ids that AutoTokenizer gives for `directory`, or raise a UserError.

    `tokenizer` was loaded from the vocabulary file in `directory`. It is returned itself if no setting changes it.
    """
    model_config, settings, special_tokens_map, added_token_ids = (
        _read_optional_json(directory / name) for name in SETTINGS_FILE_NAMES
    )
    class_name = _resolve_tokenizer_class(directory, model_config, settings)
    if "added_tokens_decoder" not in settings:
        # transformers reads the two older files only in this case.
        markers = _list_markers(settings)
        settings |= special_tokens_map
        settings["added_tokens_decoder"] = {
            token_id: {"content": token, "normalized": token not in markers}
            for token, token_id in added_token_ids.items()
        }
    serialized = tokenizer.to_str()
    state = json.loads(serialized)
    default_template = template
    if class_name in _BERT_CLASSES:
        default_template = BERT_TEMPLATE
        _validate_bert_class(tokenizer, state, settings, directory)
        _apply_bert_options(state, settings)
    elif class_name in _MODEL_TYPE_BY_ROBERTA_CLASS:
        default_template = ROBERTA_TEMPLATE
        _validate_model_type(state, class_name, _MODEL_TYPE_BY_ROBERTA_CLASS[class_name], directory)
        _apply_roberta_options(state, class_name, settings)
    _validate_special_tokens(default_template.special_tokens_map | settings, template, directory)
    expected_ids = _merge_added_tokens(tokenizer, state, settings, template)
    if state == json.loads(serialized):
        return tokenizer

    updated_tokenizer = Tokenizer.from_str(json.dumps(state))
    for token, expected_id in expected_ids.items():
        if (token_id := updated_tokenizer.token_to_id(token)) != expected_id:
            raise UserError(
                f"The added token “{token}” in {directory} is declared with id {expected_id}, but the vocabulary gives "
                f"it id {token_id}. Restore the tokenizer files that were saved together."
            )
    return updated_tokenizer


def find_roberta_settings(state: JsonObject) -> JsonObject:
    """Return the settings with which RobertaTokenizer or XLMRobertaTokenizer rebuilds the tokenizer.json `state`.

    The result is empty if both classes would change the token ids.
    """
    for class_name, model_type in _MODEL_TYPE_BY_ROBERTA_CLASS.items():
        for add_prefix_space in (False, True):
            settings = {"tokenizer_class": class_name, "add_prefix_space": add_prefix_space}
            rebuilt_state = dict(state)
            _apply_roberta_options(rebuilt_state, class_name, settings)
            if state["model"]["type"] == model_type and rebuilt_state == state:
                return settings
    return {}


def _read_optional_json(path: Path) -> JsonObject:
    content = read_json(path) if path.exists() else {}
    if not isinstance(content, dict):
        raise UserError(f"{path} is corrupt: expected a JSON object, got {type(content).__name__}.")
    return content


def _resolve_tokenizer_class(directory: Path, model_config: JsonObject, settings: JsonObject) -> str | None:
    """Return the class that AutoTokenizer selects, or None if the vocabulary file alone defines the tokenizer."""
    class_name = settings.get("tokenizer_class") or model_config.get("tokenizer_class")
    if auto_map := settings.get("auto_map"):
        description = f"the custom code {auto_map}"
    elif class_name:
        if class_name in _BERT_CLASSES | _GENERIC_CLASSES:
            return class_name
        if class_name.removesuffix("Fast") in _MODEL_TYPE_BY_ROBERTA_CLASS:
            return class_name.removesuffix("Fast")
        word_tokenizer = settings.get("word_tokenizer_type")
        description = f"{class_name} with word_tokenizer_type={word_tokenizer}" if word_tokenizer else class_name
    elif not model_config:
        if not settings or (directory / "tokenizer.json").exists():
            return None
        return "BertTokenizer" if (directory / "vocab.txt").exists() else ROBERTA_CLASS
    else:
        # The configs of the first BERT releases have no model_type.
        model_type = model_config.get("model_type", "bert")
        if model_type in _BERT_MODEL_TYPES:
            return "BertTokenizer"
        if model_type in _ROBERTA_MODEL_TYPES:
            return _ROBERTA_MODEL_TYPES[model_type]
        if model_type in _GENERIC_MODEL_TYPES:
            return None
        description = f"that of model_type={model_type}"
    raise UserError(
        f"The tokenizer in {directory} is not supported: expected BertTokenizer, {ROBERTA_CLASS}, {XLM_ROBERTA_CLASS} "
        f"or PreTrainedTokenizerFast, got {description}. Use a model with one of those."
    )


def _validate_model_type(state: JsonObject, class_name: str, expected_type: str, directory: Path) -> None:
    if (model_type := state["model"]["type"]) != expected_type:
        raise UserError(
            f"transformers loads {directory} with {class_name}, which expects a {expected_type} model, but "
            f'tokenizer.json has a {model_type} model. Set "tokenizer_class": "PreTrainedTokenizerFast" in '
            f"{directory / 'tokenizer_config.json'}."
        )


def _validate_bert_class(tokenizer: Tokenizer, state: JsonObject, settings: JsonObject, directory: Path) -> None:
    """Raise a UserError if the vocabulary file contradicts what BertTokenizer assumes."""
    config_path = directory / "tokenizer_config.json"
    _validate_model_type(state, "BertTokenizer", "WordPiece", directory)
    is_lowercase = tokenizer.normalizer and tokenizer.normalizer.normalize_str("A") == "a"
    if "do_lower_case" not in settings and not is_lowercase:
        raise UserError(
            f"The vocabulary in {directory} is cased, but transformers would lowercase the text, because "
            f'do_lower_case is not set. Write {{"do_lower_case": false}}, or true, to {config_path}.'
        )


def _apply_bert_options(state: JsonObject, settings: JsonObject) -> None:
    """Replace everything in `state` that BertTokenizer builds from its own options."""
    normalizer = {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": settings.get("tokenize_chinese_chars", True),
        "strip_accents": settings.get("strip_accents"),
        "lowercase": settings.get("do_lower_case", True),
    }
    # An equivalent normalizer is kept, so that the tokenizer's digests do not change.
    if _resolve_strip_accents(normalizer) != _resolve_strip_accents(state["normalizer"] or {}):
        state["normalizer"] = normalizer
    state["pre_tokenizer"] = {"type": "BertPreTokenizer"}
    state["model"] |= {"continuing_subword_prefix": "##", "max_input_chars_per_word": _MAX_WORD_CHARACTERS}


def _apply_roberta_options(state: JsonObject, class_name: str, settings: JsonObject) -> None:
    """Replace the values in `state` that RobertaTokenizer or XLMRobertaTokenizer builds from its own options."""
    if class_name == ROBERTA_CLASS:
        state["normalizer"] = None
        state["pre_tokenizer"] = {
            "type": "ByteLevel",
            "add_prefix_space": bool(settings.get("add_prefix_space")),
            "trim_offsets": True,
            "use_regex": True,
        }
        model_options: dict[str, Any] = {
            "dropout": None,
            "unk_token": None,
            "continuing_subword_prefix": "",
            "end_of_word_suffix": "",
            "fuse_unk": False,
            "ignore_merges": False,
        }
    else:
        normalizer = state["normalizer"] or {}
        steps = normalizer.get("normalizers", [normalizer])
        state["normalizer"] = next((step for step in steps if step.get("type") == "Precompiled"), None)
        prepend_scheme = "always" if settings.get("add_prefix_space", True) else "never"
        metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": prepend_scheme, "split": True}
        state["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, metaspace]}
        model_options = {"unk_id": _XLM_ROBERTA_UNK_ID}
    state["model"] = state["model"] | model_options | {"byte_fallback": False}


def _resolve_strip_accents(normalizer: JsonObject) -> JsonObject:
    """Return `normalizer` with a null `strip_accents` replaced by `lowercase`, which is what null means."""
    if normalizer.get("strip_accents") is None:
        return normalizer | {"strip_accents": normalizer.get("lowercase")}
    return normalizer


def _validate_special_tokens(settings: JsonObject, template: InputTemplate, directory: Path) -> None:
    for key, expected_token in template.special_tokens_map.items():
        token = _get_content(settings.get(key) or expected_token)
        if token != expected_token:
            raise UserError(
                f"The tokenizer in {directory} is not supported: expected {key}={expected_token}, got {token}."
            )


def _merge_added_tokens(
    tokenizer: Tokenizer, state: JsonObject, settings: JsonObject, template: InputTemplate
) -> dict[str, int]:
    """Add the tokens that `settings` declares to `state`, and return the id that each added token must have."""
    entries = {entry["content"]: entry for entry in state["added_tokens"]}
    for token_id, declaration in settings["added_tokens_decoder"].items():
        entry = _build_entry(declaration, int(token_id))
        entries.setdefault(entry["content"], entry)

    # A marker such as [E1] is written in the text, but text is never searched for special tokens. It therefore becomes
    # a regular added token, which has the same id.
    for marker in _list_markers(settings):
        if marker in template.special_tokens:
            continue
        if marker not in entries:
            token_id = tokenizer.token_to_id(marker)
            if token_id is None:
                token_id = max(tokenizer.get_vocab_size(), *(entry["id"] + 1 for entry in entries.values()))
            entries[marker] = _build_entry({"content": marker, "normalized": False}, token_id)
        entries[marker]["special"] = False

    state["added_tokens"] = sorted(entries.values(), key=lambda entry: entry["id"])
    return {token: entry["id"] for token, entry in entries.items()}


def _build_entry(declaration: JsonObject, token_id: int) -> JsonObject:
    """Return an item of `added_tokens` in tokenizer.json, with the defaults of `tokenizers.AddedToken`."""
    is_special = declaration.get("special", False)
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": not is_special, "special": False}
    return {"id": token_id, "content": declaration["content"]} | {
        name: declaration.get(name, default) for name, default in flags.items()
    }


def _list_markers(settings: JsonObject) -> list[str]:
    """Return the special tokens that have no role in the input template, under the key of transformers 5 or 4."""
    tokens = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    return [_get_content(token) for token in (tokens.values() if isinstance(tokens, dict) else tokens)]


def _get_content(token: str | JsonObject) -> str:
    return token["content"] if isinstance(token, dict) else token
