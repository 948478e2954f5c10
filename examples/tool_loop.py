"""Lets a model call Python functions until it can answer.

python examples/tool_loop.py [MODEL] [QUESTION]
"""

import argparse
import json

import tensorlift

MOST_STEPS = 8


def get_weather(city: str) -> dict[str, object]:
    """A stand-in for a weather service."""
    return {"city": city, "celsius": 18, "sky": "sunny"}


def add(a: int, b: int) -> int:
    return a + b


def tool(name: str, description: str, **types: str) -> dict[str, object]:
    properties = {key: {"type": kind} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


FUNCTIONS = {"get_weather": get_weather, "add": add}
TOOLS = [
    tool("get_weather", "Get the current weather in a city.", city="string"),
    tool("add", "Add two integers.", a="integer", b="integer"),
]


def answer(model: tensorlift.Model, question: str) -> str:
    messages = [{"role": "user", "content": question}]
    sequence = model.sequence()  # so that each step computes only its new tokens
    for _ in range(MOST_STEPS):
        # generic_tools matters only if the model's chat template has no tool calls of its own.
        reply = model.generate(messages, tools=TOOLS, generic_tools=True, sequence=sequence)
        if not reply.tool_calls:
            return reply.content
        messages.append(reply.message)
        for call in reply.tool_calls:
            result = json.dumps(FUNCTIONS[call.name](**call.arguments))
            print(f"{call.name}({call.arguments}) -> {result}")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    raise SystemExit(f"no answer after {MOST_STEPS} steps")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("question", nargs="?", default="What is the weather in Paris?")
    parser.add_argument("--weights", default="auto")
    options = parser.parse_args()
    print(answer(tensorlift.load(options.model, weights=options.weights), options.question))
