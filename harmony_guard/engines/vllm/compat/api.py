"""For the front end: the API server, or an offline `LLM`."""

from openai.types.responses import (
    ResponseCustomToolCall,
    ResponseCustomToolCallInputDeltaEvent,
    ResponseCustomToolCallInputDoneEvent,
    Tool,
)
from openai.types.shared import Reasoning
from vllm import envs
from vllm.engine.protocol import EngineClient
from vllm.entrypoints.anthropic import api_router as anthropic_routes
from vllm.entrypoints.anthropic.protocol import AnthropicMessagesResponse
from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
from vllm.entrypoints.generate.base.protocol import (
    DeltaFunctionCall,
    DeltaMessage,
    DeltaToolCall,
    FunctionCall,
)
from vllm.entrypoints.llm import LLM
from vllm.entrypoints.mcp.tool_server import ToolServer
from vllm.entrypoints.openai.chat_completion.api_router import router as chat_router
from vllm.entrypoints.openai.chat_completion.protocol import (
    ChatCompletionRequest,
    ChatCompletionStreamResponse,
    ChatCompletionToolsParam,
)
from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
from vllm.entrypoints.openai.completion.api_router import router as completion_router
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion
from vllm.entrypoints.openai.parser.harmony_utils import BUILTIN_TOOL_TO_MCP_SERVER_LABEL
from vllm.entrypoints.openai.responses.api_router import router as responses_router
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest, ResponsesResponse
from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses
from vllm.entrypoints.openai.responses.utils import extract_tool_types
from vllm.entrypoints.serve.engine.protocol import ErrorInfo, ErrorResponse
from vllm.entrypoints.serve.tokenize.api_router import router as tokens_router
from vllm.entrypoints.serve.tokenize.serving import ServingTokenization
from vllm.inputs import EngineInput, TokensPrompt, tokens_input
from vllm.logprobs import FlatLogprobs, Logprob
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.parser.harmony import ChunkResult, HarmonyParser, Segment
from vllm.parser.parser_manager import ParserManager
from vllm.renderers.base import BaseRenderer
from vllm.renderers.chat_utils import make_tool_call_id
from vllm.renderers.online_renderer import OnlineRenderer, ResponsesRenderResult
from vllm.renderers.params import TokenizeParams
from vllm.sampling_params import BeamSearchParams, RequestOutputKind
from vllm.tool_parsers.tool_strict_level import ToolStrictLevel
from vllm.utils.async_utils import merge_async_iterators
from vllm.v1.engine.detokenizer import BaseIncrementalDetokenizer
from vllm.v1.engine.llm_engine import LLMEngine
from vllm.v1.engine.output_processor import OutputProcessor, RequestState

from harmony_guard.engines.vllm.compat import version

_SINCE_035 = version() >= (0, 35)

Serving = OpenAIServingChat | OpenAIServingResponses | OpenAIServingCompletion
ApiRequest = ChatCompletionRequest | ResponsesRequest | CompletionRequest

_SERVING = "engine_client input_processor default_sampling_params beam_search(prompt,request_id) "
_REQUEST = "vllm_xargs kv_transfer_params extract_structured_outputs "
_OUTPUTS = "(request,result_generator,request_id,model_name)"
USED = {
    OpenAIServingChat: _SERVING + "_create_chat_completion(request,raw_request) parser_cls "
    "enable_auto_tools online_renderer render_chat_request(request) "
    f"chat_completion_stream_generator{_OUTPUTS} chat_completion_stream_generator_raw{_OUTPUTS} "
    f"chat_completion_full_generator{_OUTPUTS}",
    OpenAIServingResponses: _SERVING + "_create_responses(request,raw_request) parser "
    "response_store tool_server online_renderer responses_full_generator(request) "
    "responses_stream_generator(request)",
    OpenAIServingCompletion: _SERVING + "_create_completion(request,raw_request) "
    "render_completion_request(request)",
    AnthropicServingMessages: "count_tokens(request,raw_request) _merge_inline_system",
    ServingTokenization: "create_tokenize(request,raw_request) online_renderer",
    anthropic_routes: "router JSONResponse",
    ParserManager: "get_parser(tool_parser_name,reasoning_parser_name,enable_auto_tools)",
    ChatCompletionRequest: _REQUEST + "tools tool_choice include_reasoning max_tokens "
    "max_completion_tokens messages reasoning_effort cache_salt stream parallel_tool_calls",
    ResponsesRequest: _REQUEST + "tools tool_choice store max_output_tokens "
    "model stream input instructions reasoning previous_input_messages cache_salt "
    "parallel_tool_calls build_tok_params(model_config)",
    CompletionRequest: _REQUEST + "max_tokens logprobs prompt_logprobs",
    ResponsesResponse: "output tools instructions reasoning previous_response_id status "
    "incomplete_details",
    ChatCompletionStreamResponse: "usage",
    ErrorResponse: "error",
    ErrorInfo: "code message",
    ChatCompletionToolsParam: "function",
    OnlineRenderer: "parser renderer model_config adjust_harmony_request(request) "
    "render_chat(request) render_responses(request) "
    "_make_request_with_harmony(request,should_include_tools) "
    "_render_responses_with_harmony(request,previous_messages,previous_response_outputs)",
    BaseRenderer: "tokenizer default_chat_tok_params",
    ResponsesRenderResult: "messages engine_input",
    TokenizeParams: "apply_post_tokenization(tokenizer,prompt) with_kwargs",
    ToolServer: "has_tool",
    EngineClient: "generate(prompt,sampling_params,request_id)",
    LLM: "llm_engine renderer model_config chat_template enqueue(prompts,sampling_params) "
    "wait_for_completion _add_chat_requests _render_and_add_requests(prompts,params) "
    "_preprocess_chat_one(conversation)",
    LLMEngine: "input_processor get_num_unfinished_requests abort_request(request_ids,internal)",
    BeamSearchParams: "beam_width",
    RequestOutputKind: "DELTA",
    RequestOutput: "request_id outputs finished",
    CompletionOutput: "index token_ids logprobs finish_reason stop_reason routed_experts",
    FlatLogprobs: "__iter__",
    Logprob: "logprob",
    OutputProcessor: "process_outputs(engine_core_outputs) request_states",
    RequestState: "from_new_request(tokenizer,request) request_index detokenizer "
    "_new_request_output",
    BaseIncrementalDetokenizer: "update(new_token_ids,stop_terminated) stop output_text",
    HarmonyParser: "parse(model_output,request) parse_delta(delta_text,delta_token_ids,request) "
    "process_chunk(token_ids) flush count_reasoning_tokens(token_ids) tool_strict_level",
    DeltaMessage: "reasoning content tool_calls",
    DeltaToolCall: "function",
    DeltaFunctionCall: "name arguments",
    Segment: "channel recipient delta completed_message " + ("token_index" if _SINCE_035 else ""),
}


def text_segment(channel: str, recipient: str | None, text: str, token: int | None) -> Segment:
    """From 0.35 on, a segment names its token, for logprobs."""
    segment = Segment(channel, recipient, text)
    return segment._replace(token_index=token) if _SINCE_035 else segment


def has_instructions_in_system_message() -> bool:
    return bool(envs.VLLM_GPT_OSS_HARMONY_SYSTEM_INSTRUCTIONS)
