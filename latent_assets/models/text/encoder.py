"""This module describes a text encoder and its tokenizer from their files, without torch."""

import os
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from latent_assets.conventions import Conventions
from latent_assets.errors import ModelError, RecipeError
from latent_assets.models.contract import Description, Network
from latent_assets.models.repository import (
    ModelFiles,
    NoAccessError,
    Repository,
    configured,
    find_files,
    first_complete,
    open_repository,
    read_json,
    usual_weight_names,
)
from latent_assets.recipe import TextSettings
from latent_assets.strictness import warn_or_refuse

if TYPE_CHECKING:
    from latent_assets.models.text.network import Tokenize

# Bump this version when a code change alters the computed values.
_CODE_VERSION = 1
# Version 1 pooled at the same token as transformers. Version 2 enters a fingerprint only if that
# token is not the end-of-text token, so that columns that were already correct stay valid.
_POOLING_CODE_VERSION = 2

_FAMILIES = {"t5": "t5", "clip": "clip", "clip_text_model": "clip"}
# These config keys give the width, the layers and the vocabulary, with transformers' defaults.
_SIZES = {
    "t5": {"d_model": 512, "num_layers": 6, "vocab_size": 32128},
    "clip": {"hidden_size": 512, "num_hidden_layers": 12, "vocab_size": 49408},
}
_T5_LENGTH = 512
# transformers prefers this file to any other vocabulary.
_WHOLE_TOKENIZER = "tokenizer.json"
_CONFIG, _SPECIAL_TOKENS = "tokenizer_config.json", "special_tokens_map.json"
_SETTINGS = _CONFIG, _SPECIAL_TOKENS, "added_tokens.json"
# A family's tokenizer needs all the files of one of these vocabularies.
_VOCABULARIES = {
    "t5": [[_WHOLE_TOKENIZER], ["spiece.model"]],
    "clip": [["vocab.json", "merges.txt"], [_WHOLE_TOKENIZER]],
}
# With this `eos_token_id`, which most published configs have, transformers pools at the highest
# token id in the text. With any other value, it pools at the token with that id.
_LEGACY_END = 2
_DEFAULT_END, _DEFAULT_END_NUMBER = "<|endoftext|>", 49407


class TextEncoder:
    """A text encoder gives a row for each token, and then one for the pooled output if it has one.

    All rows are zero-padded to the larger of the hidden width and the pooled width.
    """

    def __init__(self, settings: TextSettings, strict: bool = False) -> None:
        if not find_spec("transformers"):
            raise RecipeError("`text` needs the extra latent-assets[text]. Install it.")
        self.settings = settings
        subfolders = ("", "text_encoder") if settings.subfolder is None else [settings.subfolder]
        if os.path.isabs(settings.model) and os.path.isfile(settings.model):
            raise ModelError(
                f"{settings.model} is a file, but a text encoder needs its config and tokenizer "
                "too. Give its folder, and choose among the files there with `variant`."
            )
        names = usual_weight_names("model.safetensors", "pytorch_model.bin", settings.variant)
        self.files = files = find_files(settings.model, names, subfolders, settings.revision)
        kind = files.config.get("model_type", "")
        if kind not in _FAMILIES:
            raise ModelError(
                f"{settings.model} is {f'a {kind} model' if kind else 'of no stated type'}. "
                "The text encoders that work are T5's and CLIP's, as transformers saves them."
            )
        self.family = _FAMILIES[kind]
        has_projection = "CLIPTextModelWithProjection" in (files.config.get("architectures") or ())
        self.is_projected = has_projection if settings.projection is None else settings.projection
        text_config = files.config.get("text_config") or files.config
        sizes = configured(text_config, _SIZES[self.family])
        self.width, self.layers, self.vocabulary_size = sizes.values()
        self.pooled_width, self.positions = None, None
        if self.family == "clip":
            projected_width = files.config.get("projection_dim", 512)
            self.pooled_width = projected_width if self.is_projected else self.width
            self.positions = text_config.get("max_position_embeddings", 77)
        self.max_length = settings.max_length or self.positions or _T5_LENGTH
        self._check(self.layers, self.positions)
        folder = settings.tokenizer
        if folder is None:
            parent, name = posixpath.split(files.subfolder)
            folder = posixpath.join(parent, name.replace("text_encoder", "tokenizer"))
        self.tokenizer = _find_tokenizer(files, folder, self.family, strict)
        self.description = self._describe(files)
        self.pooled_description = self._describe_pooled(text_config)

    def load(self) -> Network:
        from latent_assets.models.text.network import load_network

        end_of_text = self._loaded_tokenizer.eos_token_id if self.family == "clip" else None
        projection = self.pooled_width if self.is_projected else None
        return load_network(self.files, self.settings, end_of_text, projection)

    def load_tokenizer(self) -> "Tokenize":
        from latent_assets.models.text.network import tokenize

        return partial(tokenize, self._loaded_tokenizer, self.max_length, self.settings.padded)

    @cached_property
    def _loaded_tokenizer(self) -> Any:
        from latent_assets.models.text.network import load_tokenizer

        return load_tokenizer(self.tokenizer, self.family)

    def _check(self, layers: int, positions: int | None) -> None:
        name, layer = self.settings.name, self.settings.layer
        if positions and self.max_length > positions:
            raise RecipeError(
                f"the max_length of {name} is {self.max_length}, but the model has only "
                f"{positions} positions."
            )
        if layer is not None and not -layers - 1 <= layer <= layers:
            raise RecipeError(f"the layer of {name} is {layer}, but it has {layers} layers.")
        if self.settings.projection and self.family != "clip":
            raise RecipeError(f"projection is for CLIP, but {name} is a T5.")

    def _describe(self, files: ModelFiles) -> Description:
        chosen: Conventions = {
            "family": self.family,
            "max_length": self.max_length,
            "layer": self.settings.layer,
            "padded": self.settings.padded,
            "projection": self.is_projected,
        }
        incidental = ("transformers_version", "dtype", "torch_dtype", "architectures")
        config = {k: v for k, v in files.config.items() if k not in incidental and k[:1] != "_"}
        return Description(
            settings={
                **chosen,
                "config": config,
                "weights": files.digest(),
                "tokenizer": self.tokenizer.digest(),
                "code_version": _CODE_VERSION,
            },
            conventions={"model": files.name, "revision": files.commit, **chosen},
            dimensions=("position", "channel"),
            shape=(None, self.width),
        )

    def _describe_pooled(self, text_config: dict[str, Any]) -> Description | None:
        if not (width := self.pooled_width):
            return None
        settings = self.description.settings
        if not transformers_pools_at_the_end(text_config, self.vocabulary_size, self.tokenizer):
            settings = settings | {"pooling_code_version": _POOLING_CODE_VERSION}
        return replace(self.description, settings=settings, dimensions=("channel",), shape=(width,))


def _find_tokenizer(model: ModelFiles, subfolder: str, family: str, strict: bool) -> ModelFiles:
    """Return the vocabulary files, followed by those optional tokenizer files that exist."""
    repository = open_repository(model.name, None, model.commit)

    def below(names: Sequence[str]) -> list[str]:
        return [posixpath.join(subfolder, name) for name in names]

    choices = [below(names) for names in _VOCABULARIES[family]]
    optional = below([_WHOLE_TOKENIZER, *_SETTINGS])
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
        settings = {name: repository.fetch(name) for name in below(_SETTINGS)}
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
