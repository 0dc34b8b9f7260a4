def text_of(completion):
    return completion if isinstance(completion, str) else completion[0]["content"]
