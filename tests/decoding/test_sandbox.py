import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tensorlift.decoding.templates import metering
from tensorlift.decoding.templates.chat_template import render_chat
from tensorlift.errors import TensorliftError

CHAT = [{"role": "user", "content": "Hi"}]


def theirs(template):
    return render_jinja_template([CHAT], chat_template=template)[0][0]


def growing(start, step, times=99):
    loop = f"{{% for _ in range({times}) %}}{{% set n.x = {step} %}}{{% endfor %}}"
    return f"{{% set n = namespace(x={start}) %}}{loop}"


@pytest.mark.parametrize(
    "template",
    [
        "{% set n = namespace(_x=1) %}",
        "{% set n = namespace({'__html__': 1}) %}",
        "{% set n = namespace() %}{% set n._x = 1 %}",
        "{% set n = namespace() %}{% set n._x %}a{% endset %}",
        "{{ dict.mro() }}",
        "{{ dict.update(messages[0], a=1) }}",
        "{{ dict.items(messages[0]) }}",
        "{{ range | tojson(default=cycler) }}",
    ],
)
def test_what_transformers_refuses_is_refused(template):
    with pytest.raises(Exception, match=r"underscore|attribute|keyword"):
        theirs(template)
    with pytest.raises(TensorliftError, match=r"underscore|attribute|keyword"):
        render_chat(template, CHAT, {})


@pytest.mark.parametrize(
    "template",
    [
        "{{ dict(a=1) }} {{ dict.fromkeys('ab', 0) }} {{ namespace(self=1).self }} {{ namespace({'a': 2}).a }}",
        "{% set n = namespace(x='a') %}{% set n.x %}{{ n.x }}b{% endset %}{{ n.x }}",
        "{{ 1 ~ none ~ missing ~ [2] ~ 'a' * 3 }}",
        "{{ 2 ** 70 % 9 - 1 }} {{ 2 ** -1 }} {{ [1] * 2 + [3] }} {{ 'abc'[::-1] }}",
        "{{ '%s %03d%%' % ('a', 1) }} {{ '%(a)s' | format(a=1) }} {{ '{:*>4} {b}'.format(1, b=2) }} {{ 3 is odd }}",
        "{{ 'a\nb' | indent(2, true) | center(12) }} {{ '7'.zfill(3) }} {{ 'a b' | replace(' ', '-') | wordwrap(2) }}",
        "{{ ', '.join(messages | map(attribute='role')) }} {{ 'ab' | reverse | join('+') }} {{ ' a '.rsplit(' ', 1) }}",
        "{{ [[1], [2]] | sum(start=[]) }} {{ range(3) | batch(2, 0) | list }}",
        "{{ 1.26 | round(1) }} {{ [2, 1] | sort }}",
        "{{ {'b': [1], 'a': 2} | tojson(indent=1, separators=(',', '='), sort_keys=true) }} {{ 'é'.encode() }}",
        "{% for a, b in [(1, [(2, [])]), (0, [])] if a recursive %}{{ a }}/{{ loop.length }}{{ loop(b) }}{% endfor %}",
        "{% macro f() %}{{ varargs }}{{ caller() }}{% endmacro %}{% call f(1) %}a{% endcall %}",
        "{% filter upper %}a{% endfilter %}{% set x | upper %}b{% endset %}{{ x }}",
        "{{ '<' | safe + '<' }} {{ '<' | safe ~ '<' }}",
        "{% autoescape true %}<{{ '<' ~ messages[0].role }}{% endautoescape %}",
    ],
)
def test_the_meter_changes_no_result(template):
    assert render_chat(template, CHAT, {}) == theirs(template)


@pytest.mark.parametrize(
    "template",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% set r = range(99999) %}{% for a in r %}{% for b in r if false %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{% set a = f(n - 1) %}{% set b = f(n - 1) %}{% endif %}{% endmacro %}{{ f(60) }}",
        "{{ range(99999) | reject('in', range(99999) | list) | list }}",
    ],
)
def test_time_is_limited_on_any_thread(template, monkeypatch):
    monkeypatch.setattr(metering, "SECONDS", 0.05)
    with ThreadPoolExecutor(1) as pool, pytest.raises(TensorliftError, match="ran for over"):
        pool.submit(render_chat, template, CHAT, {}).result()


LONG = "{% set s = 'a' * 9000 %}"


@pytest.mark.parametrize(
    "template",
    [
        LONG + "{% for _ in range(9999) %}{{ s }}{% endfor %}",
        LONG + "{% set all %}{% for _ in range(9999) %}{{ [s] }}{% endfor %}{% endset %}",
        LONG + "{% macro f(x) %}{% set a = x * 4 %}{% set b = x * 4 %}{{ f(x) }}{% endmacro %}{{ f(s) }}",
        "{% macro f() %}{{ f(varargs, varargs) }}{% endmacro %}{{ f() }}",
        *(growing("'a'", step) for step in ("n.x + n.x", "n.x ~ n.x", "[n.x, n.x]", "(n.x, n.x)", "[n.x] | tojson")),
        *(growing("'a'", step) for step in ("{1: n.x, 2: n.x}", "dict(a=n.x, b=n.x)", "'{0}{0}'.format(n.x)")),
        growing("[1]", "n.x + n.x"),
        growing("3", "n.x * n.x"),
        *(
            LONG + f"{{{{ {expression} }}}}"
            for expression in [
                *("'a' * 10**9", "10**9 * [0]", "9 ** (9 ** 9)", "1 | round(-999999999)", "(1).to_bytes(10**9, 'big')"),
                *(f"'\t'.{method}(10**9)" for method in ("center", "ljust", "rjust", "zfill", "expandtabs")),
                *("'a' | center(999999999)", "'a' | indent(width=10**9)", "[1] | batch(10**9, 0) | list"),
                *("[1] | slice(10**9) | list", "[1] | tojson(indent=10**9)", "s | list | tojson(separators=(s, s))"),
                *("'%999999999d' % 1", "'%(a).999999999f' | format(a=1)", "'%*d' % (10**9, 1)", "'%999999999d' is odd"),
                *("'{:999999999}'.format(1)", "'{:{}}'.format(1, 10**9)", "('{0}' * 9000).format(s)"),
                *("s | replace('a', s)", "s.replace('', s)", "s.join(s)", "s | map('upper') | join(s)"),
                *("s.translate({97: s})", "s | wordwrap(1, wrapstring=s)", "s | map('center', 9000) | list"),
                *("dict.fromkeys(range(99999), s)", "s.rstrip(s)", "strftime_now('%999Y' * 9000)"),
            ]
        ),
        "a" * 500_001,
    ],
    ids=lambda template: template.removeprefix(LONG)[-70:],
)
def test_size_is_limited_before_the_memory_is_taken(template, monkeypatch):
    monkeypatch.setattr(metering, "CHARACTERS", 100_000)
    tracemalloc.start()
    try:
        with pytest.raises(TensorliftError, match=r"was stopped: it (?!ran)"):
            render_chat(template, CHAT, {})
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_a_template_cannot_change_a_message():
    with pytest.raises(TensorliftError, match="non-namespace"):
        render_chat("{% set m = messages[0] %}{% set m.content %}a{% endset %}", CHAT, {})


def test_a_long_chat_is_not_charged_for_its_own_text_or_for_values_that_are_gone(monkeypatch):
    monkeypatch.setattr(metering, "CHARACTERS", 1000)
    template = (
        "{% set n = namespace(text='', seen=[]) %}{% for m in messages %}"
        "{% set n.text = n.text + m.content %}{% set n.seen = n.seen + [m] %}{% endfor %}{{ n.text }}"
    )
    assert render_chat(template, [{"role": "user", "content": "a" * 1000}] * 1000, {}) == "a" * 1_000_000
