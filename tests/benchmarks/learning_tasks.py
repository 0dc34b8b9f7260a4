"""Four tasks with few rows. The second and third are made from model-written patterns."""

import json
import random

from tests.benchmarks.test_answers import banking
from tests.support import public_data, records_in

NAMES = [
    "Ada",
    "Bruno",
    "Chen",
    "Dara",
    "Emil",
    "Farah",
    "Goran",
    "Hana",
    "Ivo",
    "Jun",
    "Kira",
    "Luis",
    "Mona",
    "Nils",
    "Oona",
    "Priya",
]
TOWNS = [
    "Leeds",
    "Porto",
    "Graz",
    "Lyon",
    "Turku",
    "Ghent",
    "Cork",
    "Split",
    "Bergen",
    "Malmo",
    "Basel",
    "Gdansk",
]
GOODS = [
    "lamp",
    "kettle",
    "ladder",
    "blanket",
    "mirror",
    "drill",
    "candle",
    "basket",
    "helmet",
    "shovel",
    "pillow",
    "bucket",
]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"]
COUNTS = {2: "two", 3: "three", 4: "four", 6: "six", 8: "eight", 12: "a dozen"}
ORDERS = [
    "{name} here. Please send {count} {item}s to {town}.",
    "Could {count} {item}s go to {town}? They are for {name}.",
    "Order for {name}, {town}: {item}s, {count} of them.",
    "I am {name} and have moved from {other} to {town}. I need {count} {item}s.",
    "Ship to {town} on {day}. {name} wants {count} {item}s.",
    "{name} rang from {town} about buying {count} {item}s.",
    "We need {count} {item}s in {town}, not in {other}. Thanks, {name}",
    "Put {name} down for {count} {item}s, to be collected in {town} by {day}.",
    "The {town} shop is out of {item}s, and {name} asks for {count}.",
]
#: For each tool, its arguments and the ways to ask for it.
TOOLS = {
    "get_weather": (
        ("town", "day"),
        ["Will it rain in {town} on {day}?", "Forecast for {town}, {day}.", "How warm is {town} on {day}?"],
    ),
    "check_stock": (
        ("item", "town"),
        [
            "Is there a {item} in stock in {town}?",
            "Stock of {item}s in {town}?",
            "Has {town} any {item} left?",
        ],
    ),
    "book_meeting": (
        ("name", "day"),
        [
            "Book a meeting with {name} on {day}.",
            "I must see {name} this {day}.",
            "Set up a {day} call with {name}.",
        ],
    ),
}


def _part(items, split):
    """The last third of any list is only in the test rows."""
    cut = 2 * len(items) // 3
    return items[:cut] if split == "train" else items[cut:]


def _values(draw, split):
    town, other = draw.sample(_part(TOWNS, split), 2)
    name, item = (draw.choice(_part(each, split)) for each in (NAMES, GOODS))
    return {"name": name, "item": item, "town": town, "other": other, "day": draw.choice(DAYS)}


def orders(split, rows):
    draw = random.Random(split)
    for _ in range(rows):
        values = _values(draw, split)
        count = draw.choice(list(COUNTS))
        text = draw.choice(_part(ORDERS, split)).format(**values, count=draw.choice([count, COUNTS[count]]))
        fields = {key: values[key] for key in ("name", "item", "town")} | {"count": count}
        yield {"prompt": text, "completion": json.dumps(fields)}


def _requests(split, rows):
    draw = random.Random(split)
    for _ in range(rows):
        values = _values(draw, split)
        name, (keys, patterns) = draw.choice(list(TOOLS.items()))
        text = draw.choice(_part(patterns, split)).format(**values)
        yield text, {"name": name, "arguments": {key: values[key] for key in keys}}


def tool_calls(split, rows):
    """SmolLM2's template has no tools, so a call is text, in the form that its makers trained."""
    for text, call in _requests(split, rows):
        yield {"prompt": text, "completion": f"<tool_call>{json.dumps([call])}</tool_call>"}


def chats_with_tools(rows):
    """These are for a model whose template has tools."""
    tools = []
    for name, (keys, _) in TOOLS.items():
        properties = {key: {"type": "string"} for key in keys}
        parameters = {"type": "object", "properties": properties, "required": list(keys)}
        function = {"name": name, "description": name.replace("_", " "), "parameters": parameters}
        tools.append({"type": "function", "function": function})
    for text, call in _requests("train", rows):
        reply = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]}
        yield {"messages": [{"role": "user", "content": text}, reply], "tools": tools}


def solutions(split):
    rows = records_in(public_data("gsm8k/test-200.jsonl"))
    return [{"prompt": x["question"], "completion": x["answer"]} for x in _part(rows, split)]


#: Each gives the training rows, the test rows and the check. Free replies are judged by their perplexity.
TASKS = {
    "banking77-10": lambda: (banking("train", 10), banking("test"), "exact"),
    "banking77-20": lambda: (banking("train", 20), banking("test"), "exact"),
    "banking77-all": lambda: (banking("train"), banking("test"), "exact"),
    "json": lambda: (list(orders("train", 150)), list(orders("test", 200)), "exact"),
    "tools": lambda: (list(tool_calls("train", 150)), list(tool_calls("test", 200)), "tools"),
    "free": lambda: (solutions("train"), solutions("test"), None),
}
