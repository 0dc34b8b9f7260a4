"""How a tuned model expects to be prompted and stopped. It travels in a model's or an adapter's metadata."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace

import gguf

from nbllm.formats.model_file import ModelFile

TEMPLATE_KEY = "tokenizer.chat_template"
UNTRAINED_KEY = "nbllm.chat.untrained_end_ids"
_SYSTEM_KEY, _END_IDS_KEY = "nbllm.chat.system_prompt", "nbllm.chat.end_ids"
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


@dataclass(frozen=True)
class ChatFormat:
    """Only what differs from the base model is filled in."""

    template: str = ""
    system_prompt: str = ""
    #: The tokens that end a reply under that template, for an adapter that is exported without its base.
    end_ids: tuple[int, ...] = ()
    #: End markers that training avoided. Training every weight moves them, so they cannot be found again.
    untrained_end_ids: tuple[int, ...] = ()

    @classmethod
    def of_adapters(cls, adapters: Iterable[ModelFile]) -> "ChatFormat":
        """Where they disagree, the last one counts."""
        chat = cls()
        for file in adapters:
            texts = [file.get(key, str, "") for key in (TEMPLATE_KEY, _SYSTEM_KEY)]
            ids = [_ids(file, key) for key in (_END_IDS_KEY, UNTRAINED_KEY)]
            chat = chat.updated(cls(texts[0], texts[1], ids[0], ids[1]))
        return chat

    def updated(self, newer: "ChatFormat") -> "ChatFormat":
        return replace(self, **{x.name: value for x in fields(newer) if (value := getattr(newer, x.name))})

    def applied_to(self, file: ModelFile) -> ModelFile:
        """Served with any other template, the model would not see what it was trained on."""
        writer, kept, serving = gguf.GGUFWriter(None, file.architecture), file.metadata, file.serving
        writer.add_string(TEMPLATE_KEY, self.template)  # the writer leaves out what is empty
        writer.add_string(_SYSTEM_KEY, self.system_prompt)
        writer.add_array(_END_IDS_KEY, list(self.end_ids))
        writer.add_array(UNTRAINED_KEY, list(self.untrained_end_ids))
        added = {key: each for key, each in writer.kv_data[0].items() if key != "general.architecture"}
        if self.template:
            kept = {key: each for key, each in kept.items() if not key.startswith(TEMPLATE_KEY)}
            serving = serving and replace(serving, template=None)
        return replace(file, metadata=kept | added, serving=serving)


def _ids(file: ModelFile, key: str) -> tuple[int, ...]:
    return tuple(file.get_list(key, int)) if key in file.metadata else ()
