# vLLM's image with harmony-guard. NOT BUILT OR RUN by this project: test it before you rely on it.
#
# From the root of a clone:
#   docker build -f examples/Dockerfile -t vllm-harmony-guard .
#   docker run --gpus all --ipc=host -p 8000:8000 \
#       -v ~/.cache/huggingface:/root/.cache/huggingface vllm-harmony-guard openai/gpt-oss-20b

ARG VLLM_VERSION=0.36.0
FROM vllm/vllm-openai:v${VLLM_VERSION}

COPY pyproject.toml README.md /tmp/harmony-guard/
COPY grammars /tmp/harmony-guard/grammars
COPY harmony_guard /tmp/harmony-guard/harmony_guard

# With the extra, pip keeps the image's vLLM and the versions that it pins.
RUN python3 -m pip install --no-cache-dir '/tmp/harmony-guard[vllm]'

# The entry point is still vLLM's. Roll back with `docker run -e HARMONY_GUARD_MODE=off`.
ENV HARMONY_GUARD_MODE=guard
