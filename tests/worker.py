"""The stand-in's worker, with a script for requests that bring one, and a drafter.

Choose it with `--worker-cls tests.worker.ScriptedWorker`. It reads these `vllm_xargs`:

replay        Token ids, as a list or a JSON string. The script is followed for as long as the
              masks allow its next token. From the first refusal, or its end, the model samples.
replay_force  Follow the script even against the masks.
replay_loop   After the script, repeat this token for as long as the masks allow it.
replay_turns  A JSON string: one script for each generation of a tool loop. The number of calls
              since the last user message in the prompt says whose turn it is.

Under a `--speculative-config` it drafts the script, or else the model's likeliest tokens with
no regard for the masks. In every other proposal, one draft is swapped for a marker or a
padding id, which is nearly always illegal.
"""

import json
import math
import random
from functools import lru_cache

from harmony_guard.protocol.vocabulary import LOGITS_WIDTH, Marker, encode
from harmony_guard.standin.sampling import Row
from harmony_guard.standin.worker import StandinWorker

_BAD_DRAFTS = (*map(int, Marker), LOGITS_WIDTH - 1)


class ScriptedWorker(StandinWorker):
    def choose(self, logits, row):
        token = _scripted(row)
        forced = _options(row.request).get("replay_force")
        if token is not None and (forced or logits[token] > -math.inf):
            return token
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


def _options(request):
    return request.params.extra_args or {}


def _scripted(row):
    """The script's next token, if the output has kept to the script so far."""
    script, loop = _script(row.request), _options(row.request).get("replay_loop")
    if not script and loop is None:
        return None
    output = row.output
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


def _calls_since_user(request):
    prompt, user = request.tokens[: request.prompt_length], encode("<|start|>user")
    start = max((at for at in range(len(prompt)) if prompt[at : at + 2] == user), default=0)
    return prompt[start:].count(Marker.CALL)
