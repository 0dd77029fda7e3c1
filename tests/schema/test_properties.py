"""Random schemas, with the `jsonschema` library as the judge."""

import math
import os
import random
import re
from fractions import Fraction
from itertools import permutations, product

import pytest

from culet.errors import InvalidRequestError
from culet.text.tools import declare_tools
from tests.schema.harness import SYNTAXES, Language, compiled, is_valid, tool_grammar

SCALE = int(os.environ.get("CULET_FUZZ", "1"))
KEYS = ["a", "ab", "b"]
SCALARS = [None, True, False, 0, 1, 2, 7, -3, 0.5, 2.5, "", "a", "ab", "b", "ba0", 'a"\n']
PATTERNS = ["^a", "b$", "^[ab]+$", r"^\w{1,2}$", "a|^b", r"^(?!ab)", r"^\D*$", r'^[^"]*$']


def random_value(rng, depth=2):
    kind = rng.randrange(4 if depth else 2)
    if kind == 2:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    if kind == 3:
        return {key: random_value(rng, depth - 1) for key in KEYS if rng.random() < 0.5}
    return rng.choice(SCALARS)


def random_schema(rng, depth, kind=None, has_negation=True, may_refer=False):
    def child():
        return (
            random_schema(rng, depth - 1, None, has_negation, True)
            if depth
            else rng.choice([True, {"type": "integer"}])
        )

    def sibling():
        return random_schema(rng, depth - 1, rng.choice([kind, kind, None]), has_negation)

    def some(items):
        return [each for each in items if rng.random() < 0.5]

    if may_refer and rng.random() < 0.15:
        return {"$ref": "#/$defs/node"}
    kind = kind or rng.choice(["object", "object", "array", "string", "integer", "number", "boolean"])
    bounds = {name: lambda: rng.choice([-3, 0, 0.5, 1, 2, 7, 100]) for name in ("minimum", "maximum")}
    bounds |= {f"exclusive{name.title()}": each for name, each in bounds.items()}
    keywords = {
        "object": {
            "required": lambda: some(KEYS[:2]),
            "additionalProperties": lambda: rng.choice([False, child()]),
            "patternProperties": lambda: {rng.choice(PATTERNS): child() for _ in range(2)},
            "propertyNames": lambda: rng.choice([{"enum": KEYS[1:]}, {"maxLength": 2}, {"pattern": "^a"}]),
            "minProperties": lambda: 1,
            "maxProperties": lambda: rng.randrange(1, 4),
        },
        "array": {
            "items": child,
            "prefixItems": lambda: [child(), child()],
            "minItems": lambda: rng.randrange(3),
            "maxItems": lambda: rng.randrange(4),
            "uniqueItems": lambda: True,
        },
        "string": {
            "pattern": lambda: rng.choice(PATTERNS),
            "minLength": lambda: rng.randrange(3),
            "maxLength": lambda: rng.randrange(4),
        },
        "boolean": {},
    }.get(kind, bounds | {"multipleOf": lambda: rng.choice([2, 3])})
    schema = {name: make() for name, make in keywords.items() if rng.random() < 0.3}
    if kind == "object":
        schema["properties"] = {key: child() for key in some(KEYS)}
    if rng.random() < 0.8:
        schema["type"] = rng.choice([kind, kind, [kind, "null"]])
    if rng.random() < 0.15:
        schema["enum"] = [random_value(rng, 1) for _ in range(8)]
    for name in ("allOf", "anyOf", *(["oneOf", "not", "if"] if has_negation else [])):
        if depth and rng.random() < 0.15:
            schema[name] = [sibling(), sibling()] if name.endswith("Of") else sibling()
    if "if" in schema:
        schema |= {"then": sibling(), "else": sibling()}
    if has_negation and kind == "object" and rng.random() < 0.1:
        schema["dependentRequired"] = {"a": ["b"]}
    return schema


def random_document(rng, has_negation=True):
    node = {"anyOf": [{"type": "null"}, random_schema(rng, 1, "object", has_negation)]}
    return random_schema(rng, 2, None, has_negation) | {"$defs": {"node": node}}


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_whatever_a_strict_grammar_allows_is_valid(syntax):
    num_served = 0
    for seed in range(100 * SCALE):
        rng = random.Random(f"{syntax}{seed}")
        schema = random_document(rng)
        try:
            language = Language(schema, syntax)
        except InvalidRequestError:
            Language(schema, syntax, strict=False).sample(rng)
            continue
        num_served += 1
        guesses = filter(language.allows, (random_value(rng) for _ in range(20)))
        for value in [*guesses, *(language.sample(rng) for _ in range(3))]:
            assert is_valid(schema, value), (seed, schema, value)
    assert num_served > 45 * SCALE


def in_any_order(value):
    """Keys come in an order of the schema's choosing."""
    if isinstance(value, list):
        return [list(items) for items in product(*map(in_any_order, value))]
    if not isinstance(value, dict):
        return [value]
    orders = permutations(value)
    return [
        dict(zip(keys, each, strict=True))
        for keys in orders
        for each in product(*(in_any_order(value[key]) for key in keys))
    ]


def test_a_json_grammar_allows_whatever_is_valid():
    num_valid = 0
    for seed in range(100 * SCALE):
        rng = random.Random(seed)
        schema = random_document(rng, has_negation=False)
        language = Language(schema, "json", strict=False)
        for value in (random_value(rng) for _ in range(25)):
            if is_valid(schema, value):
                num_valid += 1
                assert any(map(language.allows, in_any_order(value))), (seed, schema, value)
    assert num_valid > 300 * SCALE


@pytest.mark.parametrize("kind", ["integer", "number"])
def test_a_range_is_exact_at_its_edges(kind):
    edges = [
        0,
        1,
        9,
        10,
        0.5,
        0.05,
        1.25,
        99.99,
        1e-7,
        5e-324,
        2**31,
        2**53,
        2**63,
        2**64 - 1,
        3.4e38,
        1.7976931348623157e308,
    ]
    edges += [-edge for edge in edges]
    for seed in range(40 * SCALE):
        rng = random.Random(seed)
        low, high = sorted(rng.sample(edges, 2))
        limits = [
            (rng.choice(["minimum", "exclusiveMinimum"]), low),
            (rng.choice(["maximum", "exclusiveMaximum"]), high),
        ]
        schema = {"type": kind, **dict(rng.sample(limits, rng.choice([1, 2, 2])))}
        if kind == "integer":
            near = [int(edge) + step for edge in edges if abs(edge) < 1e30 for step in (-1, 0, 1)]
        else:
            near = [math.nextafter(edge, to) for edge in map(float, edges) for to in (-1e308, edge, 1e308) if edge]
        near = [value or 0 for value in near]  # Never -0.0.
        if valid := [value for value in near if is_valid(schema, value)]:
            language = Language(schema, "json")
            assert list(filter(language.allows, near)) == valid, schema
            assert is_valid(schema, value := language.sample(rng)), (schema, value)


def test_a_multiple_is_one():
    for seed in range(40 * SCALE):
        rng = random.Random(seed)
        step = rng.choice([0.01, 0.07, 0.25, 0.001, 2.5, 7, 60, 1024, 3600])
        limits = {"minimum": rng.choice([-1e30, -90, 0, 0.015]), "maximum": rng.choice([1e30, 3600.5, 99999.99])}
        schema = {
            "type": "number",
            "multipleOf": step,
            **dict(rng.sample(list(limits.items()), 2 if step > 10 else rng.randrange(3))),
        }
        value = Language(schema, "json", strict=step != 0.07).sample(rng)
        assert schema.get("minimum", value) <= value <= schema.get("maximum", value), (schema, value)
        assert step == 0.07 or abs(value) > 1e11 or Fraction(str(value)) % Fraction(str(step)) == 0, (schema, value)


def random_pattern(rng, depth=2):
    atoms = [
        "a",
        "b",
        ".",
        "[ab]",
        "[^a]",
        r"\d",
        r"\w",
        r"\W",
        r"\s",
        r"[\w-]",
        '"',
        r"\\",
        r"\n",
        r"\u00e9",
        "/",
        r"[^\0/]",
    ]
    items = []
    for _ in range(rng.randrange(1, 4)):
        if depth and rng.random() < 0.3:
            opener = rng.choice(["(", "(?:", "(?=", "(?!"])
            items.append(
                f"{opener}{random_pattern(rng, depth - 1)})" + ("?" if len(opener) == 1 and rng.random() < 0.5 else "")
            )
        else:
            items.append(rng.choice(atoms) + rng.choice(["", "", "*", "+?", "?", "{2}", "{0,2}"]))
    pattern = "^" * (rng.random() < 0.25 * depth) + "".join(items) + "$" * (rng.random() < 0.3)
    return f"{pattern}|{random_pattern(rng, depth - 1)}" if depth and rng.random() < 0.3 else pattern


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_a_pattern_matches_what_python_finds(syntax):
    num_served = 0
    for seed in range(80 * SCALE):
        rng = random.Random(f"{syntax}{seed}")
        pattern = random_pattern(rng)
        texts = ["".join(rng.choices('aab0 "\\\n/-\0', k=rng.randrange(5))) for _ in range(40)]
        try:
            language = Language({"type": "string", "pattern": pattern}, syntax)
        except InvalidRequestError:
            continue
        num_served += 1
        search = re.compile(pattern.replace("$", r"\Z")).search
        assert list(filter(language.allows, texts)) == list(filter(search, texts)), pattern
    assert num_served > 60 * SCALE


def random_junk(rng, depth=3):
    keywords = (
        "type properties items prefixItems required enum const anyOf oneOf allOf not if then $ref $id description"
    )
    keywords += (
        " additionalProperties patternProperties propertyNames pattern format minimum multipleOf minItems nullable"
    )
    keywords += " maxItems minProperties maxProperties uniqueItems dependencies unevaluatedProperties default x"
    leaves = [None, True, False, 0, 2, -1, 1e300, 10**30, "#", "#/properties/x", "#/anyOf/0", "(", "date", "x", ""]
    kind = rng.randrange(5) if depth else 0
    if kind == 0:
        return rng.choice([*leaves, "string", "object", "array", "null", "integer"])
    if kind == 1:
        return [random_junk(rng, depth - 1) for _ in range(rng.randrange(3))]
    return {name: random_junk(rng, rng.randrange(depth)) for name in rng.sample(keywords.split(), rng.randrange(6))}


def test_no_schema_fails_a_tool_that_is_not_strict():
    for seed in range(300 * SCALE):
        rng = random.Random(seed)
        schema = {"properties": {"x": random_junk(rng)}, "allOf": [random_junk(rng)]}
        (tool,) = declare_tools([{"type": "function", "function": {"name": "f", "parameters": schema}}])
        assert tool["function"]["parameters"]["type"] == "object"
        compiled(tool_grammar({"f": schema}, mode="auto"))
