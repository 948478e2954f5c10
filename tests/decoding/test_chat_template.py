import json

import pytest

from tensorlift.decoding.templates.chat_template import plain_messages, render_chat
from tensorlift.errors import TensorliftError

USER = {"role": "user", "content": "Hi"}
STRINGS = "{% for m in messages %}[{{ m.content }}]{% endfor %}"
PARTS = "{% for m in messages %}[{% for part in m.content %}{{ part.text }}{% endfor %}]{% endfor %}"


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def calls(body):
    return "{% for m in messages %}{% for call in m.tool_calls %}{% set x = call.function.arguments %}" + (
        body + "{% endfor %}{% endfor %}"
    )


def calling(arguments, **fields):
    call = {"type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [USER, {"role": "assistant", "tool_calls": [call], **fields}]


@pytest.mark.parametrize(
    ("body", "joined"),
    [
        ("{{ m.content }}", "a\nb"),
        ("{{ '' + m.content }}", "a\nb"),
        ("{{ m.content if m.content is string }}", "a\nb"),
        ("{{ m.content if m.content is string else m.content | tojson }}", "a\nb"),
        ("{{ m.content[0].text }}", "a\nb"),
        ("{{ m.content if m.content is string else m.content[0].text }}", "a\nb"),
        ("{% for part in m.content %}{{ part.text if part.type == 'text' }}{% endfor %}", "ab"),
        ("{{ m.content if m.content is string else m.content | join('+', 'text') }}", "a+b"),
    ],
)
@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_content_comes_in_the_form_that_the_template_reads(body, joined, role):
    template = "{% for m in messages %}[" + body + "]{% endfor %}"
    for content, text in ("a", "a"), (parts("a"), "a"), (parts("a", "b"), joined), ([], ""):
        assert render_chat(template, [USER, {"role": role, "content": content}], {}) == f"[Hi][{text}]"


def test_each_role_has_its_own_form():
    template = (
        "{% for m in messages %}{{ bos_token + (m.content if m.role == 'system' else m.content[0].text) }}{% endfor %}"
    )
    assert render_chat(template, [{"role": "system", "content": parts("a")}, USER], {"bos_token": "^"}) == "^a^Hi"


@pytest.mark.parametrize("template", [STRINGS, PARTS])
@pytest.mark.parametrize("part", ["a", {"text": "a"}, {"type": "input_text", "text": "a", "image": None}])
def test_other_spellings_of_a_text_part(template, part):
    assert render_chat(template, [{"role": "user", "content": [part]}], {}) == "[a]"


@pytest.mark.parametrize("template", [STRINGS, PARTS])
@pytest.mark.parametrize(
    ("role", "part", "named"),
    [
        ("user", {"type": "image_url", "image_url": {"url": "cat.png"}}, "'image_url'"),
        ("user", {"type": "image", "image": object()}, "'image'"),
        ("user", {"video": "cat.mp4"}, "'video'"),
        ("user", {"type": "text", "content": "a"}, "no text"),
        ("assistant", {"type": "thinking", "thinking": "hm"}, "'thinking'"),
        ("tool", {"type": "input_audio"}, "'input_audio'"),
    ],
)
def test_a_part_that_is_not_text_is_refused_by_name(template, role, part, named):
    with pytest.raises(TensorliftError, match=rf"messages\[1\] has a part .*{named}"):
        render_chat(template, [USER, {"role": role, "content": [*parts("a"), part]}], {})


def test_reasoning_parts_and_a_tools_list_reach_a_template_that_reads_them():
    reply = {"role": "assistant", "content": [{"type": "thinking", "thinking": "hm"}, *parts("a")]}
    assert render_chat(PARTS.replace("part.text", "part[part.type]"), [USER, reply], {}) == "[Hi][hma]"
    assert render_chat(STRINGS, [USER, {"role": "tool", "content": [1, 2]}], {}) == "[Hi][[1, 2]]"


@pytest.mark.parametrize(
    ("body", "written"),
    [
        ("{{ x | tojson }}", '{"city": "Tromsø"}'),
        ("{{ x }}", '{"city": "Tromsø"}'),
        ("{{ '' + x }}", '{"city": "Tromsø"}'),
        ("{{ x if x is string else x | tojson }}", '{"city": "Tromsø"}'),
        ("{{ x | tojson if m.content is none }}", '{"city": "Tromsø"}'),
        ("{{ m.content + x | tojson }}", '{"city": "Tromsø"}'),
        ("{% for key, value in x.items() %}{{ key }}={{ value }}{% endfor %}", "city=Tromsø"),
    ],
)
def test_arguments_as_json_text_equal_the_object(body, written):
    arguments = {"city": "Tromsø"}
    for given in arguments, json.dumps(arguments, separators=",:"), json.dumps(json.dumps(arguments)):
        for fields in {}, {"content": None}, {"content": ""}:
            chat = calling(given, **fields)
            assert render_chat(calls(body), chat, {}) == written
            assert chat == calling(given, **fields)


def test_arguments_that_are_not_json():
    assert render_chat(calls("{{ x | tojson }}"), calling(""), {}) == "{}"
    assert render_chat(calls("{{ x }}"), calling("print(1)"), {}) == "print(1)"
    with pytest.raises(TensorliftError, match=r"messages\[1\] has a tool call whose arguments are not a JSON object"):
        render_chat(calls("{{ x | tojson }}"), calling('{"city": '), {})


def test_escapes_in_arguments_are_read_before_control_tokens_are_looked_for():
    assert plain_messages(calling('{"a": "\\u003cs>"}')) == calling({"a": "<s>"})
