"""Model-written chat templates in the manner of several families, each with that family's oddities."""

MARKERS = [
    *("<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
    *("<start_of_turn>", "<end_of_turn>", "[INST]", "[/INST]", "<|user|>", "<|assistant|>", "<|end|>"),
]

TEMPLATES = {
    "chatml": r"""
{%- for turn in messages %}{{ '<|im_start|>' ~ turn.role ~ '\n' ~ turn.content ~ '<|im_end|>\n' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}""",
    # A date in a system turn that is always there, and trimmed content.
    "llama3": r"""
{%- macro head(role) %}{{ '<|start_header_id|>' ~ role ~ '<|end_header_id|>\n\n' }}{% endmacro %}
{{- bos_token ~ head('system') ~ 'Today: ' ~ strftime_now('%d %b %Y') ~ '<|eot_id|>' }}
{%- for turn in messages %}
    {{- head(turn.role) }}{% generation %}{{ turn.content | trim }}<|eot_id|>{% endgeneration %}
{%- endfor %}
{%- if add_generation_prompt %}{{ head('assistant') }}{% endif %}""",
    # No system role, another name for the assistant, and a check of the order.
    "gemma": r"""
{%- set has_system = messages[0].role == 'system' %}
{{- bos_token }}
{%- for turn in messages[1 if has_system else 0:] %}
    {%- if (turn.role == 'user') != loop.index is odd %}
        {{- raise_exception('Roles must alternate') }}
    {%- endif %}
    {{- '<start_of_turn>' ~ turn.role | replace('assistant', 'model') ~ '\n' }}
    {%- if has_system and loop.first %}{{ messages[0].content ~ '\n\n' }}{% endif %}
    {{- turn.content | trim ~ '<end_of_turn>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}""",
    # No header for a reply, and the system turn goes into the last message, if that is the user's.
    "mistral": r"""
{{- bos_token }}
{%- for turn in messages %}
    {%- if turn.role == 'system' %}{% continue %}{% endif %}
    {%- if turn.role == 'user' %}
        {{- '[INST] ' }}
        {%- if loop.last and messages[0].role == 'system' %}{{ messages[0].content ~ '\n\n' }}{% endif %}
        {{- turn.content ~ '[/INST]' }}
    {%- else %}{{ ' ' ~ turn.content | trim ~ eos_token }}{% endif %}
{%- endfor %}""",
    # Thoughts are shown only after the last question. It has tools.
    "qwen3": r"""
{%- set seen = namespace(question=0) %}
{%- for turn in messages %}
    {%- if turn.role == 'user' %}{% set seen.question = loop.index %}{% endif %}
{%- endfor %}
{%- if tools %}{{ '<|im_start|>system\n' ~ tools | tojson ~ '<|im_end|>\n' }}{% endif %}
{%- for turn in messages %}
    {%- set parts = turn.content.split('</think>') %}
    {{- '<|im_start|>' ~ turn.role ~ '\n' }}
    {%- if turn.role == 'assistant' and loop.index > seen.question %}
        {%- set thought = turn.reasoning_content | default(parts[0][7:] if parts[1:] else '') %}
        {{- '<think>\n' ~ thought | trim ~ '\n</think>\n\n' }}
    {%- endif %}
    {{- parts[-1].lstrip('\n') }}
    {%- for call in turn.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}{{ '<think>\n\n</think>\n\n' if enable_thinking is false }}
{%- endif %}""",
    # The prompt opens a thought block, and the history has none.
    "r1": r"""
{%- for turn in messages %}
    {{- '<|' ~ turn.role ~ '|>' ~ turn.content.split('</think>')[-1] }}
    {{- eos_token if turn.role == 'assistant' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|assistant|><think>\n' }}{% endif %}""",
    # A whole conversation ends with EOS.
    "phi": r"""
{%- for turn in messages %}{{ '<|' ~ turn.role ~ '|>\n' ~ turn.content ~ '<|end|>\n' }}{% endfor %}
{{- '<|assistant|>\n' if add_generation_prompt else eos_token }}""",
}
