import jinja2
import pytest

from culet.errors import CheckpointError, InvalidRequestError
from culet.text import template
from culet.text.template import ChatTemplate


def render(source):
    return ChatTemplate(source, {}).render([{"role": "user", "content": "Hi"}], (), False, {})


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% for a in [1, 2] recursive %}{{ loop([1, 2]) if loop.depth < 60 }}{% endfor %}",
        "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}",
    ],
)
def test_a_template_that_runs_on_is_ended(monkeypatch, source):
    monkeypatch.setattr(template, "_MAX_CPU_S", 0.02)
    with pytest.raises(InvalidRequestError, match="ran for more than"):
        render(source)


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("{% set text = 'a' * 9999 %}{% for a in range(99999) %}{{ text }}{% endfor %}", "wrote more than"),
        ("{{ 'a' * 10 ** 12 }}", "too large"),
        ("{{ 10 ** 12 * [0] }}", "too large"),
        ("{{ 9 ** (9 ** 9) }}", "too large"),
    ],
)
def test_a_template_that_makes_too_much_is_ended(source, complaint):
    with pytest.raises(InvalidRequestError, match=complaint):
        render(source)


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages[0].get('role') }} {{ messages[0].get('no') }} {{ messages[0].get('no', 1) }} {{ {1: 2}.get(1) }}",
        "{% macro f(x, y=2) %}{{ x }}{{ y }}{{ caller() if caller }}{% endmacro %}{% for a in 'a' %}{{ f(a) }}"
        "{% call f(1, y={}.get(1)) %}{{ messages[0].get('role') }}{% endcall %}{% endfor %}",
        "{% macro f(x) %}{{ x }}!{% endmacro %}{% set ns = namespace({'get': f}, self=1) %}{% set ns.a = 2 %}"
        "{{ ns.get(3) }} {{ ns.self }} {{ ns['a'] }} {{ ns.b is defined }} {{ namespace(a=1) }}",
    ],
)
def test_the_quick_paths_write_what_jinja_does(source):
    assert render(source) == jinja2.Template(source).render(messages=[{"role": "user", "content": "Hi"}])


@pytest.mark.parametrize(
    "lookup", ["ns.__dict__.items()", "ns['__class__'].mro()", "ns.__setitem__('a', 1)", "ns.get(1)"]
)
def test_a_namespace_shows_only_its_values(lookup):
    with pytest.raises(InvalidRequestError, match=r"unsafe|has no attribute"):
        render("{% set ns = namespace() %}{{ " + lookup + " }}")


def test_ordinary_products_are_left_alone():
    assert render("{{ '-' * 3 }} {{ 2 * 3 }} {{ 2 ** 10 }} {{ 0.5 * 3 }}") == "--- 6 1024 1.5"


@pytest.mark.parametrize("source", ["{% break %}", "{{ " + "(" * 5000 + ")" * 5000 + " }}"], ids=["break", "deep"])
def test_a_template_that_python_cannot_compile_is_the_checkpoints_fault(source):
    with pytest.raises(CheckpointError, match="cannot be compiled"):
        render(source)
