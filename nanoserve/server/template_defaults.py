"""What `--chat-template` and `--default-chat-template-kwargs` set for every chat.

A template that writes a query and a document is for reranking instead.
"""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from nanoserve.server.json_text import Json
from nanoserve.server.limits import MAX_TEMPLATE_GROWTH

if TYPE_CHECKING:
    from nanoserve.engine import Engine


@dataclass(frozen=True, slots=True)
class TemplateDefaults:
    template: str | None = None  # Jinja source, or the name of one of the model's templates
    variables: Json = field(default_factory=dict)
    max_characters: int | None = None  # of the text that the template makes

    def for_body(self, size: int) -> "TemplateDefaults":
        """With a limit, since a template's indented JSON can be a thousand times its input."""
        return replace(self, max_characters=size + MAX_TEMPLATE_GROWTH)

    def applied_to(self, options: Json) -> Json:
        """The keywords for `InputProcessor.tokenize_chat`. A request's own variables win."""
        asked = options["chat_template_kwargs"]
        variables = dict(self.variables)
        if "reasoning_effort" in asked and "enable_thinking" in variables:
            variables["enable_thinking"] = asked["reasoning_effort"] != "none"
        if "tools" in options:
            variables.pop("tools", None)  # the variable would hide the request's tools
        return options | {
            "chat_template": self.template,
            "chat_template_kwargs": variables | asked,
            "max_characters": self.max_characters,
        }

    def check(self, engine: "Engine") -> None:
        """Refuse at the start what would otherwise fail every chat."""
        if self.template is None and not self.variables:
            return
        inputs = engine.session.inputs
        options = self.applied_to({"chat_template_kwargs": {}})
        try:
            inputs.prompts.require_generation()
            inputs.chats.render([{"role": "user", "content": "Hi"}], **options)
        except (TypeError, ValueError) as error:
            if self._writes_pairs(engine):
                return
            flag = "--chat-template" if self.template else "--default-chat-template-kwargs"
            raise ValueError(f"{flag}: {error}") from None

    def _writes_pairs(self, engine: "Engine") -> bool:
        """Reranking passes no variables to its template."""
        if self.template is None or self.variables:
            return False
        try:
            engine.session.inputs.pooling().score("a", "b", chat_template=self.template)
        except (TypeError, ValueError):
            return False
        return True


MODELS_OWN = TemplateDefaults()
