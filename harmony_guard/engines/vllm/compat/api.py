"""For the front end: the API server, or an offline `LLM`."""

from vllm.engine.protocol import EngineClient
from vllm.entrypoints.anthropic.protocol import AnthropicMessagesResponse
from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
from vllm.entrypoints.generate.base.protocol import (
    DeltaFunctionCall,
    DeltaMessage,
    DeltaToolCall,
    FunctionCall,
)
from vllm.entrypoints.mcp.tool_server import ToolServer
from vllm.entrypoints.openai.chat_completion.protocol import (
    ChatCompletionRequest,
    ChatCompletionResponse,
    ChatCompletionResponseChoice,
    ChatCompletionToolsParam,
    ChatMessage,
)
from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion
from vllm.entrypoints.openai.parser.harmony_utils import BUILTIN_TOOL_TO_MCP_SERVER_LABEL
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses
from vllm.entrypoints.openai.responses.utils import extract_tool_types
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.inputs import EngineInput, tokens_input
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.parser.harmony import ChunkResult, HarmonyParser, Segment
from vllm.renderers.chat_utils import make_tool_call_id
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.sampling_params import BeamSearchParams, RequestOutputKind
from vllm.tool_parsers.gptoss_tool_parser import GptOssToolParser
from vllm.tool_parsers.tool_strict_level import ToolStrictLevel
from vllm.utils.async_utils import merge_async_iterators
from vllm.v1.engine.detokenizer import BaseIncrementalDetokenizer
from vllm.v1.engine.output_processor import OutputProcessor, RequestState

from harmony_guard.engines.vllm.compat import version

_SINCE_035 = version() >= (0, 35)

Serving = OpenAIServingChat | OpenAIServingResponses | OpenAIServingCompletion
ApiRequest = ChatCompletionRequest | ResponsesRequest | CompletionRequest

_SERVING = "engine_client input_processor default_sampling_params beam_search(prompt,request_id) "
_REQUEST = "vllm_xargs kv_transfer_params extract_structured_outputs "
USED = {
    OpenAIServingChat: _SERVING + "_create_chat_completion(request,raw_request) parser_cls "
    "enable_auto_tools online_renderer",
    OpenAIServingResponses: _SERVING + "_create_responses(request,raw_request) parser msg_store "
    "tool_server online_renderer responses_full_generator(request) "
    "responses_stream_generator(request)",
    OpenAIServingCompletion: _SERVING + "_create_completion(request,raw_request) "
    "render_completion_request(request)",
    AnthropicServingMessages: "messages_full_converter(generator)",
    ChatCompletionRequest: _REQUEST + "tools tool_choice include_reasoning max_tokens "
    "max_completion_tokens",
    ResponsesRequest: _REQUEST + "tools tool_choice previous_response_id max_output_tokens",
    CompletionRequest: _REQUEST + "max_tokens logprobs prompt_logprobs",
    ChatCompletionResponse: "choices",
    ChatCompletionResponseChoice: "message finish_reason",
    ChatCompletionToolsParam: "function",
    ChatMessage: "tool_calls",
    OnlineRenderer: "parser",
    ToolServer: "has_tool",
    EngineClient: "generate(prompt,sampling_params,request_id)",
    BeamSearchParams: "beam_width",
    RequestOutputKind: "DELTA",
    RequestOutput: "request_id outputs finished",
    CompletionOutput: "index token_ids logprobs finish_reason stop_reason",
    OutputProcessor: "process_outputs(engine_core_outputs) request_states",
    RequestState: "from_new_request(tokenizer,request) request_index detokenizer",
    BaseIncrementalDetokenizer: "update(new_token_ids,stop_terminated) stop output_text",
    HarmonyParser: "parse(model_output,request) parse_delta(delta_text,delta_token_ids,request) "
    "process_chunk(token_ids) flush count_reasoning_tokens(token_ids) tool_parser_cls "
    "tool_strict_level",
    DeltaMessage: "reasoning content tool_calls",
    DeltaToolCall: "function",
    DeltaFunctionCall: "name arguments",
    Segment: "channel recipient delta completed_message " + ("token_index" if _SINCE_035 else ""),
}


def text_segment(channel: str, recipient: str | None, text: str, token: int | None) -> Segment:
    """From 0.35 on, a segment names its token, for logprobs."""
    segment = Segment(channel, recipient, text)
    return segment._replace(token_index=token) if _SINCE_035 else segment
