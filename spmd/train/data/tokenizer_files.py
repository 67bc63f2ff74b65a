"""A model's tokenizer as transformers' `AutoTokenizer` builds it, which is often not what `tokenizer.json` says.

Importing transformers takes seconds and hundreds of megabytes on each rank, so the classes that the supported models
use are built here. Any other is left to transformers.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from spmd.errors import Error
from spmd.files import read_json, read_text
from spmd.train.defaults import hub_library

TOKENIZER, SETTINGS = "tokenizer.json", "tokenizer_config.json"
SPECIAL_TOKENS, ADDED_TOKENS = "special_tokens_map.json", "added_tokens.json"
CHAT_TEMPLATE = "chat_template.jinja"
MAX_TOKENIZER_BYTES = 256 << 20
# The class that takes tokenizer.json as it is.
AS_WRITTEN = "PreTrainedTokenizer"
ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
# The classes that are built here, with their default special tokens.
CLASSES: dict[str, dict[str, str | None]] = {
    AS_WRITTEN: {},
    "GPT2Tokenizer": {**dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"), "pad_token": None},
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
}
QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class TokenizerFiles(NamedTuple):
    """`path` is the `tokenizer.json`, with the other files beside it. The rest is from the model's config."""

    path: Path
    model_type: str
    named_class: str | None = None

    def beside(self, name: str) -> dict[str, Any]:
        path = self.path.with_name(name)
        return read_json(path) if path.exists() or path.is_symlink() else {}


def built(files: TokenizerFiles) -> Any:
    """A `tokenizers.Tokenizer` that neither truncates nor pads."""
    library, text = hub_library("tokenizers"), read_text(files.path, MAX_TOKENIZER_BYTES)
    try:
        description, settings = json.loads(text), files.beside(SETTINGS)
        kind = _class_of(files, settings, text)
        if kind not in CLASSES or settings.keys() & {"auto_map", "fast_tokenizer_files"}:
            tokenizer = _from_transformers(files, kind)
        else:
            tokenizer = library.Tokenizer.from_str(text)
            if kind != AS_WRITTEN:
                tokenizer = _rebuilt(library, tokenizer, description["model"], kind, settings)
            _add_tokens(library, tokenizer, files, description, kind, settings)
        tokenizer.no_truncation()
        tokenizer.no_padding()
    except Error:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise Error(f"Cannot read the tokenizer {files.path} ({cause}). Fetch or save its files again.") from None
    if getattr(tokenizer.model, "dropout", None):
        raise Error(f"{files.path} drops merges at random, so no run could be repeated. Set its dropout to null.")
    return tokenizer


def _class_of(files: TokenizerFiles, settings: Mapping[str, Any], text: str) -> str:
    named = (settings.get("tokenizer_class") or files.named_class or "").removesuffix("Fast")
    # For these two, transformers does not trust the class that the files name.
    if files.model_type in ("mistral", "qwen2"):
        return "Qwen2Tokenizer" if files.model_type == "qwen2" else AS_WRITTEN
    if named == "TokenizersBackend" or (named == "LlamaTokenizer" and '"ByteLevel"' in text):
        return AS_WRITTEN
    return named or ("GPT2Tokenizer" if files.model_type == "gpt2" and not is_unnamed(files) else AS_WRITTEN)


def named_tokens(files: TokenizerFiles) -> dict[str, str]:
    """The special tokens by their roles, which a chat template may use."""
    settings = files.beside(SETTINGS)
    older = {} if "added_tokens_decoder" in settings else files.beside(SPECIAL_TOKENS)
    kind = _class_of(files, settings, read_text(files.path, MAX_TOKENIZER_BYTES))
    extra = settings.get("extra_special_tokens")
    entries = CLASSES.get(kind, {}) | settings | older | (extra if isinstance(extra, dict) else {})
    texts = {
        key: x.get("content") if isinstance(x, dict) else x for key, x in entries.items() if key.endswith("_token")
    }
    return {key: text for key, text in texts.items() if isinstance(text, str)}


def is_unnamed(files: TokenizerFiles) -> bool:
    """Whether transformers would take it for GPT-2's, for want of a class, and lose text because it is no BPE."""
    if files.model_type != "gpt2" or files.named_class or files.beside(SETTINGS).get("tokenizer_class"):
        return False
    return "merges" not in json.loads(read_text(files.path, MAX_TOKENIZER_BYTES))["model"]


def _from_transformers(files: TokenizerFiles, kind: str) -> Any:
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise Error(
            f"The tokenizer in {files.path.parent} is a {kind}, which only transformers builds. Install it with: "
            "pip install transformers."
        ) from None
    return AutoTokenizer.from_pretrained(files.path.parent, trust_remote_code=False).backend_tokenizer


def _rebuilt(library: Any, written: Any, model: Mapping[str, Any], kind: str, settings: Mapping[str, Any]) -> Any:
    """These classes keep only the file's vocabulary, its merges and the tokens that it puts around a text."""
    vocab, splitters, is_llama = model["vocab"], library.pre_tokenizers, kind == "LlamaTokenizer"
    vocab = vocab if isinstance(vocab, dict) else {token: number for number, (token, _) in enumerate(vocab)}
    merges = [tuple(pair.split(" ") if isinstance(pair, str) else pair) for pair in model.get("merges", ())]
    tokenizer = library.Tokenizer(library.models.BPE(vocab, merges, fuse_unk=is_llama, byte_fallback=is_llama))
    has_space = is_llama if settings.get("add_prefix_space") is None else settings["add_prefix_space"]
    if is_llama:
        scheme = ("always" if settings.get("legacy") else "first") if has_space else "never"
        tokenizer.pre_tokenizer = splitters.Metaspace(prepend_scheme=scheme, split=False)
    elif kind == "GPT2Tokenizer":
        tokenizer.pre_tokenizer = splitters.ByteLevel(add_prefix_space=has_space)
    else:
        words = splitters.Split(library.Regex(QWEN2_WORDS), "isolated")
        tokenizer.normalizer = library.normalizers.NFC()
        tokenizer.pre_tokenizer = splitters.Sequence([words, splitters.ByteLevel(has_space, use_regex=False)])
    if written.post_processor:
        tokenizer.post_processor = written.post_processor
    if decoder := written.decoder if is_llama else library.decoders.ByteLevel():
        tokenizer.decoder = decoder
    return tokenizer


def _add_tokens(
    library: Any, tokenizer: Any, files: TokenizerFiles, description: Mapping[str, Any], kind: str, settings: Any
) -> None:
    """Adds the tokens that the files list by number, and then the special ones that they only name."""

    def token(entry: Any, **changes: bool) -> Any:
        flags = {"content": entry} if isinstance(entry, str) else entry
        return library.AddedToken(**{key: x for key, x in flags.items() if key not in ("id", "__type")} | changes)

    def content(entry: Any) -> str:
        return entry if isinstance(entry, str) else entry["content"]

    is_old = "added_tokens_decoder" not in settings
    padding = {"pad_token": description["padding"]["pad_token"]} if description.get("padding") else {}
    older = files.beside(SPECIAL_TOKENS) if is_old else {}
    named, extra = _special_tokens(padding | CLASSES[kind] | settings, older)
    special, roles = named + extra, [*map(content, named)]
    names = [*map(content, special)]
    if is_old:
        given = [content(entry) for entries in _special_tokens(settings, older) for entry in entries]
        listed = files.beside(ADDED_TOKENS).items()
        numbered = {n: token(text, special=text in given, normalized=text not in given) for text, n in listed}
        numbered |= {entry["id"]: token(entry) for entry in description.get("added_tokens", ())}
    else:
        numbered = {int(number): token(entry) for number, entry in settings["added_tokens_decoder"].items()}
    present = tokenizer.get_added_tokens_decoder().values()
    known, same = {x.content for x in (*present, *numbered.values())}, {*map(repr, present)}
    for new in (new for _, new in sorted(numbered.items()) if repr(new) not in same):
        new.special |= new.content in roles
        tokenizer.add_tokens([new])
    tokenizer.add_tokens([token(entry, special=True) for entry in special if content(entry) not in known])
    if kind == "Qwen2Tokenizer":
        tokenizer.add_tokens([token(name, special=True) for name in names])
    tokenizer.encode_special_tokens = bool(settings.get("split_special_tokens"))


def _special_tokens(settings: Mapping[str, Any], older: Mapping[str, Any]) -> tuple[list[Any], list[Any]]:
    """Those with a role and the others, each as a text or as flags. `older` is the special_tokens_map.json."""
    merged, extra = {**settings, **older}, settings.get("extra_special_tokens")
    custom = [key for key, x in merged.items() if key.endswith("_token") and isinstance(x, str | dict)]
    named = [merged.get(key) for key in dict.fromkeys((*ROLES, *custom))]
    named += extra.values() if isinstance(extra, dict) else ()
    return [entry for entry in named if entry], _extra_tokens(settings) or _extra_tokens(older)


def _extra_tokens(settings: Mapping[str, Any]) -> list[Any]:
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    return extra if isinstance(extra, list) else []
