"""One tool loop and one extraction, which every dialect must carry alike."""

import json

import pytest
from pydantic import BaseModel

streaming_and_not = pytest.mark.parametrize("streams", [False, True])

QUESTION = {"role": "user", "content": "Weather?"}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Looks outside", "parameters": PARAMETERS}
ARGUMENTS = [{"city": 'Z"ü\nrich'}, {"city": "東京"}]
RESULTS = ["rain", "sun <|im_end|>"]
CALLS = [f"<call>{json.dumps({'name': 'weather', 'arguments': x}, ensure_ascii=False)}</call>" for x in ARGUMENTS]
CALLING = "<think>Two cities.</think>Looking." + "".join(CALLS)
# What the second prompt adds to the first and its reply.
AFTER_CALLING = "".join(f"<|im_end|>\n<|im_start|>tool\n{x}" for x in RESULTS) + "<|im_end|>\n<|im_start|>assistant\n"

UNENFORCEABLE = {"type": "json_schema", "schema": {"type": "array", "uniqueItems": True}}


class Person(BaseModel):
    name: str
    age: int


ADA = Person(name="Ada", age=36)
ADA_TEXT = json.dumps(ADA.model_dump())


def check_the_loop(actor):
    """The reply went back as it was generated, and so the second prompt continues the first."""
    first, second = actor.prompts
    assert json.dumps({"type": "function", "function": FUNCTION}) in first
    assert second == first + CALLING + AFTER_CALLING
