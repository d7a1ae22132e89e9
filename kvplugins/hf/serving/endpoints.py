"""The server's endpoints: those that generate under the pool, and those that are refused."""

from typing import Any, NoReturn

from transformers.cli.serving.chat_completion import ChatCompletionHandler
from transformers.cli.serving.completion import CompletionHandler
from transformers.cli.serving.model_manager import ModelManager
from transformers.cli.serving.response import ResponseHandler
from transformers.cli.serving.utils import BaseHandler, Modality, prompt_length

from . import checks, usage
from .client import Reuse, current_reuse


class _Pooled(BaseHandler):
    """Checks a request, takes its salt and reports its cached tokens. A `ValueError` becomes a 400."""

    _usage_details = "prompt_tokens_details"

    async def handle_request(self, body: dict[str, Any], request_id: str) -> Any:
        reuse = Reuse(checks.checked_salt(body.pop("cache_salt", None)))
        checks.check_generation_config(body.get("generation_config"))
        current_reuse.set(reuse)
        response = await super().handle_request(body, request_id)
        return usage.with_cached_tokens(response, self._usage_details, reuse)

    def render_messages(self, engine: Any, messages: list[dict[str, Any]], body: dict[str, Any]) -> Any:
        checks.check_template_kwargs(body.get("chat_template_kwargs"), engine.processor)
        checks.check_media(self.get_processor_inputs_from_messages(messages, Modality.MULTIMODAL))
        return super().render_messages(engine, messages, body)

    def _build_generation_kwargs(self, body: dict[str, Any], model_generation_config: Any) -> dict[str, Any]:
        kwargs = super()._build_generation_kwargs(body, model_generation_config)
        if not (isinstance(kwargs["max_new_tokens"], int) and kwargs["max_new_tokens"] > 0):
            raise ValueError("The limit on new tokens must be a whole number, 1 or more.")
        return kwargs

    def _check_prompt_length(self, engine: Any, inputs: dict[str, Any]) -> None:
        if not prompt_length(inputs):
            raise ValueError("The prompt has no tokens. Send some text.")
        super()._check_prompt_length(engine, inputs)


class Chat(_Pooled, ChatCompletionHandler):
    pass


class Completions(_Pooled, CompletionHandler):
    pass


class Responses(_Pooled, ResponseHandler):
    _usage_details = "input_tokens_details"


class Refused:
    """Stands for two endpoints: decisions would ignore the policy, and transcriptions take no salt."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    async def handle_request(self, *args: Any) -> NoReturn:
        raise ValueError(
            "This endpoint does not run under the cache policy. "
            "Use /v1/chat/completions, /v1/completions or /v1/responses, or start transformers serve."
        )


class OneModel(ModelManager):
    """Lets `/load_model` load only the model of the command line."""

    def load_model_streaming(self, model: str) -> Any:
        self.get_engine(model)  # refuses any other model with a 400, before the stream has begun with a 200
        return super().load_model_streaming(model)
