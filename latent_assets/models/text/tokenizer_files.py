"""This module finds a tokenizer's files, and reads what a fingerprint must know of them."""

import posixpath
from collections.abc import Iterator, Sequence
from typing import Any

from latent_assets.errors import ModelError
from latent_assets.models.repository import (
    ModelFiles,
    NoAccessError,
    Repository,
    first_complete,
    open_repository,
    read_json,
)
from latent_assets.strictness import warn_or_refuse

CHAT_TEMPLATE, PROCESSORS_CHAT_TEMPLATE = "chat_template.jinja", "chat_template.json"
IMAGE_PROCESSOR_FILES = "preprocessor_config.json", "processor_config.json"

# transformers prefers this file to any other vocabulary.
_WHOLE_TOKENIZER = "tokenizer.json"
_CONFIG, _SPECIAL_TOKENS = "tokenizer_config.json", "special_tokens_map.json"
_SETTINGS = _CONFIG, _SPECIAL_TOKENS, "added_tokens.json"
# A family's tokenizer needs all the files of one of these vocabularies.
_VOCABULARIES = {
    "t5": [[_WHOLE_TOKENIZER], ["spiece.model"]],
    "umt5": [[_WHOLE_TOKENIZER], ["spiece.model"]],
    "clip": [["vocab.json", "merges.txt"], [_WHOLE_TOKENIZER]],
    "decoder": [["vocab.json", "merges.txt"], [_WHOLE_TOKENIZER], ["tokenizer.model"]],
}
# With this `eos_token_id`, which most published configs have, transformers pools at the highest
# token id in the text. With any other value, it pools at the token with that id.
_LEGACY_END = 2
_DEFAULT_END, _DEFAULT_END_NUMBER = "<|endoftext|>", 49407


def find_tokenizer(
    model: ModelFiles, subfolder: str, family: str, further: Sequence[str], strict: bool
) -> ModelFiles:
    """Return the vocabulary files, followed by those optional and `further` files that exist."""
    repository = open_repository(model.name, None, model.commit)

    def below(names: Sequence[str]) -> list[str]:
        return [posixpath.join(subfolder, name) for name in names]

    choices = [below(names) for names in _VOCABULARIES[family]]
    optional = below([_WHOLE_TOKENIZER, *_SETTINGS, *further])
    if vocabulary := first_complete(choices, repository.cached):
        try:
            others = [repository.fetch(name) for name in optional]
        except NoAccessError:
            # Other tools fill the cache without always noting which files do not exist, and such
            # a cache must work without a network.
            doubt = _doubt(repository, optional, family)
            warn_or_refuse(doubt, strict=strict, error=ModelError)
            others = [repository.cached(name) for name in optional]
    else:
        # Fetch the settings first. Otherwise an interrupted download could leave only the
        # vocabulary, which a later offline run would mistake for the complete tokenizer.
        settings = {name: repository.fetch(name) for name in optional[1:]}
        vocabulary = repository.require(choices)
        others = [repository.fetch(optional[0]), *settings.values()]
    found = dict.fromkeys(path for path in (*vocabulary.values(), *others) if path)
    return ModelFiles(model.name, {}, list(found), model.commit, subfolder)


def _doubt(repository: Repository, optional: list[str], family: str) -> str:
    """Name the files that the cache lacks, but that the hub has or may have."""
    uncached = [name for name in optional if not repository.cached(name)]
    doubtful = [name for name in uncached if repository.has(name) is not False]
    doubt = (
        f"The Hugging Face Hub cannot be asked about {repository.location}, and the cache lacks "
        f"{' and '.join(doubtful)}. If the model's tokenizer needs such a file, the embeddings "
        "are wrong."
    )
    for name in doubtful:
        if family == "clip" and posixpath.basename(name) == _CONFIG:
            doubt += (
                f" Without {name}, a CLIP gets the default pad token, which is wrong for SDXL's "
                "second text encoder and for that of SD 2."
            )
    return f"{doubt} Run once with access to the hub to settle that."


def transformers_pools_at_the_end(
    config: dict[str, Any], vocabulary_size: int, tokenizer: ModelFiles
) -> bool:
    """Tell whether transformers pools a CLIP at the text's end. `config` is the text model's."""
    files = {path.name: read_json(path) for path in tokenizer.weights if path.suffix == ".json"}
    settings = files.get(_CONFIG, {}) | files.get(_SPECIAL_TOKENS, {})
    try:
        numbers = _numbers_by_token(files)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ModelError(
            f"the files in {tokenizer.weights[0].parent} are not those of a CLIP tokenizer. "
            "Check `tokenizer`, or fetch the model again."
        ) from None
    end = numbers.get(next(_tokens_in(settings.get("eos_token")), _DEFAULT_END))
    stated: object = config.get("eos_token_id", _DEFAULT_END_NUMBER)
    if end is None or stated != _LEGACY_END:
        return stated == end
    # A special token that the vocabulary lacks is given the next free id.
    special = (value for key, value in settings.items() if key.endswith(("_token", "_tokens")))
    has_unnumbered = any(token not in numbers for token in _tokens_in(list(special)))
    has_later_tokens = has_unnumbered or max(numbers.values()) > end
    return not (has_later_tokens and vocabulary_size > end + 1)


def _numbers_by_token(files: dict[str, dict[str, Any]]) -> dict[str, int]:
    whole = files.get(_WHOLE_TOKENIZER, {})
    numbers: dict[str, int] = whole.get("model", {}).get("vocab") or files.get("vocab.json", {})
    listed = files.get(_CONFIG, {}).get("added_tokens_decoder", {})
    return (
        numbers
        | files.get("added_tokens.json", {})
        | {token["content"]: token["id"] for token in whole.get("added_tokens", ())}
        | {token["content"]: int(number) for number, token in listed.items()}
    )


def _tokens_in(value: object) -> Iterator[str]:
    """Yield a setting's tokens, each of which is a text or an object with its `content`."""
    match value:
        case str(token) | {"content": str(token)}:
            yield token
        case list() | dict():
            for each in value.values() if isinstance(value, dict) else value:
                yield from _tokens_in(each)
