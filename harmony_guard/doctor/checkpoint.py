"""A model folder or a hub repository. Three small files are read, and no code of theirs is run."""

import json
import os
import reprlib
from collections.abc import Callable, Generator, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download
from openai_harmony import HarmonyError
from tokenizers import Tokenizer

from harmony_guard.decoding.sampling import RECOMMENDED, SamplingPolicy
from harmony_guard.doctor.findings import Finding, Status
from harmony_guard.errors import CommandError
from harmony_guard.protocol.vocabulary import (
    FIRST_SPECIAL,
    STOP_TOKENS,
    TOKENIZER_SIZE,
    Marker,
    find_mismatch,
    ordinary_tokens,
)

_Settings = dict[str, Any]


def check_checkpoint(target: str) -> Iterator[Finding]:
    """Raises CommandError if there is no such model, or the hub cannot be reached."""
    find = _finder(target)
    if (path := find("config.json")) is None:
        raise CommandError(f"{target} has no config.json; name a model in transformers' layout")
    config = yield from _settings(path)
    if config is not None:
        yield (finding := _model_type(config))
        if finding.status is not Status.OK:
            return  # The other fixes would only break another kind of model.
        yield _width(config)
    yield from _tokenizer(find("tokenizer.json"))

    # transformers and vLLM both fall back on config.json.
    path = find("generation_config.json")
    generation = (yield from _settings(path)) if path else config
    if generation is not None:
        yield _stop_tokens(generation)
        yield _sampling(generation)


def _finder(target: str) -> Callable[[str], Path | None]:
    folder = Path(os.path.expanduser(target))
    if os.path.isdir(folder):
        return lambda name: folder / name if os.path.exists(folder / name) else None
    if os.path.exists(folder):
        raise CommandError(f"{target} is a file; name the folder that holds config.json")
    return partial(_download, target)


def _download(repository: str, name: str) -> Path | None:
    try:
        return Path(hf_hub_download(repository, name))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.HFValidationError:
        raise CommandError(
            f"{repository} is not a folder, a hub name or a URL that starts with http:// or https://"
        ) from None
    except Exception as error:  # The hub's client lets those of its HTTP library through.
        raise CommandError(
            f"{repository} is not a folder, and the hub did not give its {name} "
            f"({type(error).__name__}). Check the name, the network and HF_TOKEN"
        ) from None


def _settings(path: Path) -> Generator[Finding, None, _Settings | None]:
    """Returns the file's JSON object, or yields why there is none."""
    try:
        settings = json.loads(path.read_text("utf-8"))  # As transformers does: no BOM, no UTF-16.
        if isinstance(settings, dict):
            return settings
        cause = "it is not a JSON object"
    except (OSError, ValueError, RecursionError) as error:
        cause = str(error)
    fix = "download it again, or save it as JSON in plain UTF-8"
    yield Finding(Status.PROBLEM, "files", f"{path.name} cannot be read: {cause}", fix)
    return None


def _model_type(config: _Settings) -> Finding:
    if (model_type := config.get("model_type")) == "gpt_oss":
        return Finding(Status.OK, "model type", model_type)
    message = f"it is {reprlib.repr(model_type)}, and only 'gpt_oss' writes Harmony"
    return Finding(Status.PROBLEM, "model type", message, "use gpt-oss, or a fine-tune of it")


def _width(config: _Settings) -> Finding:
    width = config.get("vocab_size")
    if isinstance(width, int) and width >= TOKENIZER_SIZE:
        return Finding(Status.OK, "logits", f"{width} wide")
    message = f"vocab_size is {reprlib.repr(width)}, and Harmony has {TOKENIZER_SIZE} tokens"
    return Finding(Status.PROBLEM, "logits", message, "use a checkpoint with all of the vocabulary")


def _tokenizer(path: Path | None) -> Iterator[Finding]:
    fix = "copy tokenizer.json from openai/gpt-oss-20b"
    if path is None:
        yield Finding(Status.PROBLEM, "files", "there is no tokenizer.json", fix)
        return
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises nothing narrower.
        fix = f"if it is a Git LFS pointer, run `git lfs pull`; or else {fix}"
        yield Finding(Status.PROBLEM, "files", f"tokenizer.json cannot be read: {error}", fix)
        return
    tokenizer.no_padding()
    tokenizer.no_truncation()

    def tokenize(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False).ids)

    if moved := [marker for marker in Marker if tokenize(marker.text) != [marker]]:
        message = ", ".join(f"{marker.text} is not {marker.value}" for marker in moved)
        yield Finding(Status.PROBLEM, "control tokens", message, fix)
    else:
        yield Finding(Status.OK, "control tokens", f"all {len(Marker)} have Harmony's ids")

    try:
        harmony = ordinary_tokens()
    except HarmonyError as error:
        raise CommandError(
            f"Harmony's own vocabulary does not load ({error}); reinstall oss-harmony"
        ) from None
    texts = tokenizer.decode_batch([[token] for token in range(FIRST_SPECIAL)])
    pairs = zip(texts, harmony, strict=True)
    if differing := sum(text != data.decode(errors="replace") for text, data in pairs):
        message = f"{differing} of the {FIRST_SPECIAL} ordinary tokens differ from Harmony's"
        yield Finding(Status.PROBLEM, "vocabulary", message, fix)
    elif not moved and (mismatch := find_mismatch(tokenize)):
        yield Finding(Status.PROBLEM, "vocabulary", mismatch, fix)
    else:
        yield Finding(Status.OK, "vocabulary", f"all {FIRST_SPECIAL} ordinary tokens are Harmony's")


def _stop_tokens(generation: _Settings) -> Finding:
    listed = generation.get("eos_token_id")
    stops = listed if isinstance(listed, list) else [listed]
    faults = [
        f"{marker.text} stops generation in the middle of a turn"
        if marker in stops
        else f"generation runs on after {marker.text}"
        for marker in Marker
        if (marker in stops) != (marker in STOP_TOKENS)
    ]
    if not faults:
        return Finding(Status.OK, "stop tokens", reprlib.repr(stops))
    message = f"eos_token_id is {reprlib.repr(listed)}, so {', and '.join(faults)}"
    fix = f'set "eos_token_id": {list(STOP_TOKENS)} in generation_config.json'
    return Finding(Status.PROBLEM, "stop tokens", message, fix)


def _sampling(generation: _Settings) -> Finding:
    given = {name: generation[name] for name in RECOMMENDED if generation.get(name) is not None}
    numbers = {name: value for name, value in given.items() if isinstance(value, int | float)}
    changed = SamplingPolicy.PIN.changes(numbers)
    if odd := [name for name in given if name in changed or name not in numbers]:
        values = ", ".join(f"{name} is {reprlib.repr(given[name])}" for name in odd)
        message = f"{values}; OpenAI recommends temperature 1.0, top_p 1.0 and nothing else"
        fix = f"remove {', '.join(odd)} from generation_config.json"
        return Finding(Status.PROBLEM, "sampling", message, fix)
    if not generation.get("do_sample"):
        fix = 'set "do_sample": true in generation_config.json'
        return Finding(Status.WARNING, "sampling", "transformers will decode greedily", fix)
    return Finding(Status.OK, "sampling", "the defaults are the recommended ones")
