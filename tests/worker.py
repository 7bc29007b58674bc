"""The stand-in's worker, with a script for requests that bring one, and a drafter.

Choose it with `--worker-cls tests.worker.ScriptedWorker`. It reads these `vllm_xargs`:

replay        Token ids, as a list or a JSON string. The script is followed for as long as the
              masks allow its next token. From the first refusal, or its end, the model samples.
replay_force  Follow the script even against the masks.
replay_loop   After the script, repeat this token for as long as the masks allow it.
replay_turns  A JSON string: one script for each generation of a tool loop. The number of calls
              since the last user message in the prompt says whose turn it is.
replay_resumes  The turn so far counts even if it is in the prompt, as after a gateway's redraw.
replay_slip   Where the script has `<|start|>`, skip to its next token if the masks allow that.
record_prompt A file to which it writes the token ids of the prompt, unless that exists.
record_turn   It waits for this generation of a tool loop, counted from 0.

An agent sends no `vllm_xargs`. So a prompt may say `[[script NAME]]`, for a JSON file of them in
the folder HARMONY_GUARD_TEST_SCRIPTS.

A request with no seed gets the lowest that no other running one has, so that a test's luck is the
same in every run.

Under a `--speculative-config` it drafts the script, or else the model's likeliest tokens with
no regard for the masks. In every other proposal, one draft is swapped for a marker or a
padding id, which is nearly always illegal.
"""

import json
import math
import os
import random
import re
from functools import lru_cache
from itertools import count
from pathlib import Path

from harmony_guard.parsing.tokens import spell
from harmony_guard.protocol.vocabulary import LOGITS_WIDTH, Marker, encode
from harmony_guard.standin.sampling import Row
from harmony_guard.standin.worker import StandinWorker

[_ROLE] = encode("assistant")
_SCRIPTS = os.environ.get("HARMONY_GUARD_TEST_SCRIPTS")
_BAD_DRAFTS = (*map(int, Marker), LOGITS_WIDTH - 1)


class ScriptedWorker(StandinWorker):
    def _update_requests(self, step):
        seeds = {name: request.spare_seed for name, request in self._requests.items()}
        super()._update_requests(step)
        taken = {seeds[name] for name in self._requests if name in seeds}
        free = (seed for seed in count() if seed not in taken)
        for name, request in self._requests.items():
            request.spare_seed = seeds[name] if name in seeds else next(free)

    def choose(self, logits, row):
        options = _options(row.request)
        if "record_prompt" in options:
            _record(row.request, Path(options["record_prompt"]), options.get("record_turn"))
        token = _scripted(row)
        bias = (options.get("replay_resumes") and row.request.params.logit_bias) or {}
        floor = max([0, *bias.values()]) - 50  # A gateway's mask is a bias.
        slips = token == Marker.START and options.get("replay_slip")
        for wanted in () if token is None else (_ROLE, token) if slips else (token,):
            is_allowed = logits[wanted] > -math.inf and bias.get(wanted, 0) > floor
            if is_allowed or options.get("replay_force"):
                return wanted
        return super().choose(logits, row)

    def propose(self, request):
        drafts = []
        for _ in range(self.vllm_config.num_speculative_tokens):
            row = Row(request, len(request.tokens), drafts)
            token = _scripted(row)
            drafts.append(next(self._forward([row])).top(1)[0] if token is None else token)
        dice = random.Random(len(request.tokens))
        if drafts and dice.random() < 0.5:
            drafts[dice.randrange(len(drafts))] = dice.choice(_BAD_DRAFTS)
        return drafts

    def get_kv_connector_handshake_metadata(self):
        """Lets a KV connector's scheduler side start. There is no cache for it to fill."""


def _record(request, path, turn):
    if not path.exists() and turn in (None, _calls_since_user(request)):
        path.write_text(json.dumps(request.tokens[: request.prompt_length]))


@lru_cache(maxsize=1024)
def _options(request):
    options = request.params.extra_args or {}
    if any(key.startswith(("replay", "record")) for key in options):
        return options
    prompt = request.tokens[: request.prompt_length]
    named = _SCRIPTS and re.findall(r"\[\[script (\w+)\]\]", spell(prompt))
    return json.loads(Path(_SCRIPTS, named[-1]).read_text()) if named else {}


def _scripted(row):
    """The script's next token, if the output has kept to the script so far."""
    script, loop = _script(row.request), _options(row.request).get("replay_loop")
    if not script and loop is None:
        return None
    output = [*_begun(row.request), *row.output]
    wanted = script[: len(output) + 1]
    wanted += [None if loop is None else int(loop)] * (len(output) + 1 - len(wanted))
    return wanted[-1] if output == wanted[:-1] else None


@lru_cache(maxsize=1024)
def _script(request):
    options = _options(request)
    if "replay_turns" in options:
        turns, done = json.loads(options["replay_turns"]), _calls_since_user(request)
        return turns[done] if done < len(turns) else []
    script = options.get("replay", [])
    return [int(token) for token in (json.loads(script) if isinstance(script, str) else script)]


@lru_cache(maxsize=1024)
def _begun(request):
    """What the prompt holds of the turn."""
    if not _options(request).get("replay_resumes"):
        return []
    prompt = request.tokens[: request.prompt_length]
    starts = (at for at in range(len(prompt) - 1) if prompt[at] == Marker.START)
    last_input = max(at for at in starts if prompt[at + 1] != _ROLE)
    return prompt[prompt.index(Marker.END, last_input) + 3 :]


def _calls_since_user(request):
    prompt, user = request.tokens[: request.prompt_length], encode("<|start|>user")
    start = max((at for at in range(len(prompt)) if prompt[at : at + 2] == user), default=0)
    return prompt[start:].count(Marker.CALL)


class WatchedWorker(ScriptedWorker):
    """Keeps the last draw after each context, by seed: the token, whether it was masked, and its
    log-probability."""

    def load_model(self, **options):
        super().load_model(**options)
        self._draws, self._masked = {}, set()

    def sample_tokens(self, grammar):
        names = grammar.structured_output_request_ids if grammar else ()
        self._masked = {self._requests[name] for name in names}
        return super().sample_tokens(grammar)

    def choose(self, logits, row):
        token, request = super().choose(logits, row), row.request
        if request.params.logprobs is not None:
            context = request.params.seed, *request.tokens[: row.length], *row.drafts
            self._draws[context] = token, request in self._masked, logits.normalised()[token]
        return token

    def take_draws(self):
        draws, self._draws = self._draws, {}
        return draws
