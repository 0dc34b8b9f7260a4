"""Jinja templates that stand in for Ollama's Go templates and built-in renderers.

They serve where a GGUF has no Jinja template and Ollama's format is known. They take only plain turns.
"""

import re

from nbllm.formats.model_file import PER_LAYER_EMBEDDING, ModelFile

_PLAIN_ONLY = (
    "{% if tools or messages | selectattr('tool_calls') | list"
    " or messages | selectattr('role', 'eq', 'tool') | list %}"
    "{{ raise_exception('tools need the full template, from --chat-template') }}{% endif %}"
)
_GEMMA3 = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ '<start_of_turn>' + ('model' if message.role == 'assistant' else 'user') + '\\n' }}"
    "{{ message.content + '<end_of_turn>\\n' }}{% endfor %}"
    "{{ '<start_of_turn>model\\n' if add_generation_prompt }}"
)
_GEMMA4 = (
    "{{ bos_token }}{% set think = '<|think|>\\n' if enable_thinking else '' %}"
    "{{ '<|turn>system\\n' + think + '<turn|>\\n' if think and messages[0].role != 'system' }}"
    "{% for message in messages %}"
    "{{ '<|turn>' + ('model' if message.role == 'assistant' else message.role) + '\\n' }}"
    "{{ think if loop.first and message.role == 'system' }}"
    "{{ message.content | trim + '<turn|>\\n' }}{% endfor %}"
    "{{ '<|turn>model\\n' if add_generation_prompt }}"
)


def _markers(template: str) -> set[str]:
    """Finds the markers that begin a turn in a template."""
    known = r"<\|(?:im_start|start_header_id|start_of_role|user)\|>|<\|turn>|<start_of_turn>|\[INST\]"
    return set(re.findall(known, template))


def template_as_served(model: ModelFile, own: str) -> str | None:
    """Returns a Jinja template for the turns that Ollama gives the model, or None if they are unknown.

    `own` is the file's template, or empty. The result is empty if Ollama has no chat format either.
    """
    assert model.serving
    go = model.serving.template or ""
    renderer = model.serving.named.get("renderer")
    if own:
        return own if renderer or _markers(go) <= _markers(own) else None
    if renderer:  # "gemma4" stands for another format in the large models, which have no such embedding
        has_embedding = PER_LAYER_EMBEDDING in model.tensors
        is_small = renderer == "gemma4-small" or (renderer == "gemma4" and has_embedding)
        # Without a parser for its thoughts, Ollama does not let a model think.
        never_thinks = "" if "parser" in model.serving.named else "{% set enable_thinking = false %}"
        return _PLAIN_ONLY + never_thinks + _GEMMA4 if is_small else None
    if model.architecture == "gemma3" and _markers(go) == {"<start_of_turn>"}:
        return _PLAIN_ONLY + _GEMMA3
    return "" if re.fullmatch(r"\s*(\{\{-?\s*\.Prompt\s*-?\}\})?\s*", go) else None
