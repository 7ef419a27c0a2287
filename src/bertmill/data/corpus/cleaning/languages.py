"""Language identification with py3langid."""

__lazy_modules__ = ["py3langid.langid"]

from collections.abc import Collection
from functools import cache

from py3langid.langid import MODEL_FILE, LanguageIdentifier

from bertmill.data.corpus.cleaning.document import Document, Rejection
from bertmill.runtime.errors import UserError

REASON = "documents_in_other_languages"

# The model labels a tenth of Chinese Wikipedia's articles as Wu or Cantonese.
_MACROLANGUAGES = {"wuu": "zh", "yue": "zh"}
# A page often starts and ends with navigation, so the sample is spread over the text.
_SAMPLE_SLICE_COUNT = 4
_SAMPLE_SLICE_CHARACTERS = 150


def filter_language(languages: Collection[str], document: Document) -> Rejection | None:
    """Set `document.language` to the most probable language, and reject `document` unless that is in `languages`."""
    label, _ = _load_identifier().classify(_sample_text(document.text))
    document.language = _MACROLANGUAGES.get(label, label)
    return None if document.language in languages else Rejection(REASON, label)


def validate_languages(languages: Collection[str]) -> None:
    # Loading the model takes a second.
    if set(languages) <= {"en", "zh"}:
        return
    known_languages = set(_load_identifier().labels) - _MACROLANGUAGES.keys()
    if unknown_languages := sorted(set(languages) - known_languages):
        raise UserError(
            f"corpus.languages: “{unknown_languages[0]}” is not a known language code. "
            f"Choose from: {', '.join(sorted(known_languages))}."
        )


def _sample_text(text: str) -> str:
    stride = len(text) // _SAMPLE_SLICE_COUNT
    if stride <= _SAMPLE_SLICE_CHARACTERS:
        return text
    first_start = (stride - _SAMPLE_SLICE_CHARACTERS) // 2
    starts = range(first_start, _SAMPLE_SLICE_COUNT * stride, stride)
    return " ".join(text[start : start + _SAMPLE_SLICE_CHARACTERS] for start in starts)


@cache
def _load_identifier() -> LanguageIdentifier:
    return LanguageIdentifier.from_model_file(MODEL_FILE)
