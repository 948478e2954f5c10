"""A tool loop, a typed extraction, embeddings and reranking through each popular client, against real models.

python -m venv clients
clients/bin/pip install anthropic cohere langchain-openai openai-agents "pydantic-ai-slim[openai]" transformers
tensorlift serve MODEL sentence-transformers/all-MiniLM-L6-v2 cross-encoder/ms-marco-MiniLM-L6-v2 --generic-tools &
clients/bin/python benchmarks/clients.py

A loop passes if the tool is called for the right city and the last reply has its result. Tracing is turned off.
A search passes if it finds the one document that answers the query. Kinds of model that the server lacks are left out.
"""

import argparse
import asyncio
import json
import os
from collections.abc import Callable
from functools import partial
from typing import Any

os.environ |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"}

import anthropic
import numpy as np
import openai
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from pydantic import BaseModel

WEATHER = "What is the temperature in Paris right now?"
PERSON = "Give the name and age of this person: Ada is 36 years old."
TOKENS, STEPS = 80, 4
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_temperature", "description": "Gets the current temperature in a city.", "parameters": CITY}
QUERY, ANSWER = "Why is the sky blue?", "Air scatters blue light more than red, which colours the sky."
DOCUMENTS = [*(f"Train {number} leaves from platform {number % 9}." for number in range(1200)), ANSWER, "Cats purr."]

cities: list[str] = []


class Person(BaseModel):
    name: str
    age: int


def get_temperature(city: str) -> str:
    """Gets the current temperature in a city."""
    cities.append(city)
    return "It is 17 degrees Celsius."


def user(text: str) -> list[Any]:
    return [{"role": "user", "content": text}]


class Client:
    def __init__(self, url: str, streams: bool = False, task: str = "generate") -> None:
        self.url, self.streams = url, streams
        self.connection = {"base_url": f"{url}/v1", "api_key": "unused", "max_retries": 0}
        self.openai = openai.OpenAI(**self.connection)
        self.model = next(x.id for x in self.openai.models.list() if x.task == task)

    def loop(self) -> str:
        raise NotImplementedError

    def extract(self) -> Any:
        raise NotImplementedError

    def ask(self, api: Any, final: str, **options: Any) -> Any:
        """Through either SDK, whose helpers are alike."""
        if not self.streams:
            return (api.create if "tools" in options else api.parse)(model=self.model, **options)
        with api.stream(model=self.model, **options) as stream:
            return getattr(stream, final)()


class OpenAIChat(Client):
    def reply(self, messages: list[Any], **options: Any) -> Any:
        options |= {"messages": messages, "max_tokens": TOKENS, "temperature": 0}
        return self.ask(self.openai.chat.completions, "get_final_completion", **options).choices[0].message

    def loop(self) -> str:
        messages = user(WEATHER)
        for _ in range(STEPS):
            messages.append(reply := self.reply(messages, tools=[{"type": "function", "function": FUNCTION}]))
            if not reply.tool_calls:
                break
            for call in reply.tool_calls:
                result = get_temperature(**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        return reply.content or ""

    def extract(self) -> Any:
        return self.reply(user(PERSON), response_format=Person).parsed


class OpenAIResponses(Client):
    def reply(self, items: list[Any], **options: Any) -> Any:
        options |= {"input": items, "max_output_tokens": TOKENS, "temperature": 0}
        return self.ask(self.openai.responses, "get_final_response", **options)

    def loop(self) -> str:
        items = user(WEATHER)
        for _ in range(STEPS):
            items += (reply := self.reply(items, tools=[{"type": "function"} | FUNCTION])).output
            if not (calls := [x for x in reply.output if x.type == "function_call"]):
                break
            for call in calls:
                result = get_temperature(**json.loads(call.arguments))
                items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
        return reply.output_text

    def extract(self) -> Any:
        return self.reply(user(PERSON), text_format=Person).output_parsed


class Anthropic(Client):
    def reply(self, messages: list[Any], **options: Any) -> Any:
        api = anthropic.Anthropic(**self.connection | {"base_url": self.url}).messages
        options |= {"messages": messages, "max_tokens": TOKENS, "extra_body": {"temperature": 0}}
        return self.ask(api, "get_final_message", **options)

    def loop(self) -> str:
        messages = user(WEATHER)
        tools = [{"name": FUNCTION["name"], "description": FUNCTION["description"], "input_schema": CITY}]
        for _ in range(STEPS):
            if (reply := self.reply(messages, tools=tools)).stop_reason != "tool_use":
                break
            calls = [x for x in reply.content if x.type == "tool_use"]
            results = [
                {"type": "tool_result", "tool_use_id": x.id, "content": get_temperature(**x.input)} for x in calls
            ]
            messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
        return "".join(x.text for x in reply.content if x.type == "text")

    def extract(self) -> Any:
        return self.reply(user(PERSON), output_format=Person).parsed_output


class Framework(Client):
    """Each can speak either of OpenAI's APIs."""

    def __init__(self, url: str, streams: bool, uses_responses: bool) -> None:
        super().__init__(url, streams)
        self.uses_responses = uses_responses

    def loop(self) -> str:
        return asyncio.run(self.run(WEATHER, [get_temperature], str))

    def extract(self) -> Any:
        return asyncio.run(self.run(PERSON, [], Person))

    async def run(self, prompt: str, tools: list[Any], output: type) -> Any:
        raise NotImplementedError


class PydanticAI(Framework):
    async def run(self, prompt: str, tools: list[Any], output: type) -> Any:
        import pydantic_ai
        from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
        from pydantic_ai.providers.openai import OpenAIProvider

        async with openai.AsyncOpenAI(**self.connection) as client:
            kind = OpenAIResponsesModel if self.uses_responses else OpenAIChatModel
            model = kind(self.model, provider=OpenAIProvider(openai_client=client))
            settings = {"max_tokens": TOKENS, "temperature": 0}
            agent = pydantic_ai.Agent(model, tools=tools, output_type=output, model_settings=settings)
            limits = pydantic_ai.UsageLimits(request_limit=STEPS)
            if not self.streams:
                return (await agent.run(prompt, usage_limits=limits)).output
            async with agent.run_stream(prompt, usage_limits=limits) as stream:
                return await stream.get_output()


class OpenAIAgents(Framework):
    async def run(self, prompt: str, tools: list[Any], output: type) -> Any:
        import agents

        async with openai.AsyncOpenAI(**self.connection) as client:
            kind = agents.OpenAIResponsesModel if self.uses_responses else agents.OpenAIChatCompletionsModel
            agent = agents.Agent(
                name="assistant",
                model=kind(self.model, client),
                model_settings=agents.ModelSettings(max_tokens=TOKENS, temperature=0),
                tools=list(map(agents.function_tool, tools)),
                output_type=output,
            )
            if not self.streams:
                return (await agents.Runner.run(agent, prompt, max_turns=STEPS)).final_output
            result = agents.Runner.run_streamed(agent, prompt, max_turns=STEPS)
            async for _ in result.stream_events():
                pass
            return result.final_output


class LangChain(Framework):
    def chat(self) -> ChatOpenAI:
        options = {"max_tokens": TOKENS, "temperature": 0, "use_responses_api": self.uses_responses}
        return ChatOpenAI(model=self.model, **options, **self.connection)

    def loop(self) -> str:
        messages, function = [HumanMessage(WEATHER)], tool(get_temperature)
        chat = self.chat().bind_tools([function])
        for _ in range(STEPS):
            reply, *rest = chat.stream(messages) if self.streams else [chat.invoke(messages)]
            if not (reply := sum(rest, reply)).tool_calls:
                break
            messages += [reply, *map(function.invoke, reply.tool_calls)]
        return reply.text

    def extract(self) -> Any:
        chat = self.chat().with_structured_output(Person)
        return list(chat.stream(PERSON))[-1] if self.streams else chat.invoke(PERSON)


FRAMEWORKS = {"pydantic-ai": PydanticAI, "openai-agents": OpenAIAgents, "LangChain": LangChain}
CLIENTS: dict[str, Callable[[str, bool], Client]] = {
    "OpenAI SDK, chat": OpenAIChat,
    "OpenAI SDK, responses": OpenAIResponses,
    "Anthropic SDK": Anthropic,
} | {
    f"{name}, {api}": partial(kind, uses_responses=api == "responses")
    for name, kind in FRAMEWORKS.items()
    for api in ("chat", "responses")
}


def check_loop(client: Client) -> None:
    cities.clear()
    reply = client.loop()
    assert cities and all("Paris" in city for city in cities) and "17" in reply, (cities, reply)


def check_extraction(client: Client) -> None:
    assert (person := client.extract()) == Person(name="Ada", age=36), person


def check_vectors(query: list[float], documents: list[list[float]]) -> None:
    cosines = np.array(documents) @ query / np.linalg.norm(documents, axis=1)
    assert len(cosines) == len(DOCUMENTS) and DOCUMENTS[cosines.argmax()] == ANSWER


def openai_embeddings(client: Client, **options: Any) -> None:
    create = partial(client.openai.embeddings.create, model=client.model, **options)
    check_vectors(create(input=QUERY).data[0].embedding, [x.embedding for x in create(input=DOCUMENTS).data])


def langchain_embeddings(client: Client, is_async: bool = False, **options: Any) -> None:
    """Its default is left out: that downloads tiktoken's vocabulary, and sends ids which the server refuses."""
    embeddings = OpenAIEmbeddings(model=client.model, **options, **client.connection)
    documents = (
        asyncio.run(embeddings.aembed_documents(DOCUMENTS)) if is_async else embeddings.embed_documents(DOCUMENTS)
    )
    check_vectors(embeddings.embed_query(QUERY), documents)


def cohere_rerank(client: Client, kind: str, documents: list[Any], **options: Any) -> None:
    import cohere

    rerank = getattr(cohere, kind)(base_url=client.url, api_key="unused").rerank
    best, _ = rerank(model=client.model, query=QUERY, documents=documents, top_n=2, **options).results
    assert DOCUMENTS[best.index] == ANSWER and (not options.get("return_documents") or best.document.text == ANSWER)


SEARCHES: dict[str, dict[str, Callable[[Client], None]]] = {
    "embed": {
        "OpenAI SDK, embeddings": openai_embeddings,
        "OpenAI SDK, embeddings as 128 floats": partial(openai_embeddings, encoding_format="float", dimensions=128),
        "LangChain, embeddings": partial(langchain_embeddings, check_embedding_ctx_length=False),
        "LangChain, async embeddings": partial(langchain_embeddings, is_async=True, check_embedding_ctx_length=False),
        "LangChain, embeddings with the model's tokenizer": partial(langchain_embeddings, tiktoken_enabled=False),
    },
    "rerank": {
        "Cohere v1, rerank": partial(cohere_rerank, kind="Client", documents=DOCUMENTS, return_documents=True),
        "Cohere v1, rerank of objects": partial(
            cohere_rerank, kind="Client", documents=[{"text": x} for x in DOCUMENTS], return_documents=True
        ),
        "Cohere v2, rerank": partial(cohere_rerank, kind="ClientV2", documents=DOCUMENTS, max_tokens_per_doc=100),
    },
}


def outcome(check: Callable[[Client], None], client: Client) -> str:
    try:
        check(client)
    except Exception as error:
        return f"{error!r:.300}"
    return "ok"


def main(port: int, only: str) -> None:
    url, failures = f"http://127.0.0.1:{port}", 0
    tasks = {x.task for x in openai.OpenAI(base_url=f"{url}/v1", api_key="unused").models.list()}
    print("| Client | Tool loop | Streamed | Extraction | Streamed |\n|---|---|---|---|---|")
    for name in (x for x in CLIENTS if only in x and "generate" in tasks):
        clients = [CLIENTS[name](url, streams) for streams in (False, True)]
        cells = [outcome(check, client) for check in (check_loop, check_extraction) for client in clients]
        failures += sum(x != "ok" for x in cells)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    print("\n| Client | Search |\n|---|---|")
    for task in (x for x in SEARCHES if x in tasks):
        for name in (x for x in SEARCHES[task] if only in x):
            failures += (cell := outcome(SEARCHES[task][name], Client(url, task=task))) != "ok"
            print(f"| {name} | {cell} |", flush=True)
    raise SystemExit(bool(failures))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--only", default="", help="a part of the clients' names")
    main(**vars(parser.parse_args()))
