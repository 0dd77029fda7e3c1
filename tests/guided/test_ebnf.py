"""An EBNF grammar allows exactly the texts that it derives, wherever its lexemes are cut."""

import itertools

import pytest
from llguidance import LLMatcher, LLTokenizer

from culet import StructuredOutputsParams as Structured
from culet.errors import InvalidRequestError
from culet.text.ebnf import lexemes
from culet.text.ebnf.lark import ebnf_to_lark
from culet.text.grammar import build_grammar
from tests.mutations import cases

BYTES = LLTokenizer("byte")
ALPHABET, LONGEST = "abéè", 4  # The last two share their first byte.
TEXTS = ["".join(chars) for length in range(LONGEST + 1) for chars in itertools.product(ALPHABET, repeat=length)]
NAMES = ["root", "x", "y"]
SETS = {"[ab]": "ab", "[^a]": "béè", "[aé]": "aé", "[^é]": "abè", ".": ALPHABET}
COUNTS = {"?": (0, 1), "*": (0, LONGEST), "+": (1, LONGEST), "{2}": (2, 2), "{1,2}": (1, 2), "{2,}": (2, LONGEST)}


def allowed(grammar, texts):
    matcher = LLMatcher(BYTES, ebnf_to_lark(grammar), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    ended = {text: [*text.encode(), BYTES.eos_token] for text in texts}
    return [text for text, ids in ended.items() if matcher.validate_tokens(ids) == len(ids)]


def joined(*languages):
    texts = {""}
    for language in languages:
        texts = {head + tail for head in texts for tail in language if len(head + tail) <= LONGEST}
    return texts


def draw(rng, depth):
    """An expression, and its short texts as a function of those of each rule."""
    kind = rng.choice(["literal", "set", "name", *["choice", "join", "join", "repeat"] * depth])
    if kind == "literal":
        text = "".join(rng.choices("aabé", k=rng.choice([0, 1, 1, 1, 2, 2, 3])))
        return f'"{text}"', lambda _: {text}
    if kind == "set":
        return (text := rng.choice(list(SETS))), lambda _: set(SETS[text])
    if kind == "name":
        return (name := rng.choice(NAMES)), lambda rules: rules[name]
    text, first = draw(rng, depth - 1)
    if kind == "repeat":
        least, most = COUNTS[mark := rng.choice(list(COUNTS))]
        return f"({text}){mark}", lambda rules: joined(*[first(rules)] * least, *[first(rules) | {""}] * (most - least))
    other, second = draw(rng, depth - 1)
    if kind == "choice":
        return f"({text} | {other})", lambda rules: first(rules) | second(rules)
    return f"{text} {other}", lambda rules: joined(first(rules), second(rules))


def test_fuzz_against_the_derived_texts(monkeypatch):
    monkeypatch.setattr(lexemes, "_LETTERS", 0)  # So that they are cut as digits are.
    for rng in cases(500):
        drawn = {name: draw(rng, rng.randint(1, 3)) for name in NAMES}
        rules, last = {name: set() for name in NAMES}, None
        while rules != last:
            rules, last = {name: derive(rules) for name, (_, derive) in drawn.items()}, rules
        grammar = "\n".join(f"{name} ::= {text}" for name, (text, _) in drawn.items())
        if rules["root"]:
            assert set(allowed(grammar, TEXTS)) == rules["root"], grammar


NESTED = '\nnested ::= ("(" nested ")")?'
LOOKALIKES = [
    ('root ::= (sum "\\n")+\nsum ::= [0-9] [ \\n]* | "(" sum ")"', ["1\n", "1 \n\n(2\n)\n"], ["1", "(1\n"]),
    ('root ::= .* "ANSWER:" nested' + NESTED, ["No ANSWER: yet. ANSWER:()"], ["ANSWER:(", "()"]),
    ('root ::= "a" nested "bc" | "abd"' + NESTED, ["abc", "abd", "a()bc"], ["a()bd"]),
    ('root ::= [0-9]+ | "(" root root ")"', ["(12)", "(1(234))"], ["(1)"]),
]


@pytest.mark.parametrize(("grammar", "good", "bad"), LOOKALIKES)
def test_what_follows_may_look_like_more_of_a_rule(grammar, good, bad):
    assert allowed(grammar, good + bad) == good


def test_a_search_that_would_never_end_keeps_its_cuts(monkeypatch):
    """The first rule has 2^40 sets of states."""
    monkeypatch.setattr(lexemes, "_MAX_STEPS", 20_000)
    grammar = f'root ::= "x" [ab]* "a" {"[ab] " * 40}| [0-9]+ nested "0"' + NESTED
    assert allowed(grammar, ["10", "1()0", "11", "xa" + "b" * 40]) == ["10", "1()0", "xa" + "b" * 40]


@pytest.mark.parametrize(
    "grammar",
    [
        'root ::= text | "<" root* ">"\ntext ::= [^<>]+',
        'root ::= "<" items ">"\nitems ::= item | item items\nitem ::= [^<>]+ | root',
        'root ::= "<" items ">"\nitems ::= items item | item\nitem ::= [^<>]+ | root',
        'root ::= "<" [^<>]* root* [^<>]* ">"',
        'root ::= "<" ([^<>]{1,200} | root)* ">"',
    ],
)
def test_long_text_that_could_be_split_anywhere_stays_within_the_parsers_limits(grammar):
    text = f"<{'Some words. ' * 300}<more>>"
    assert allowed(grammar, [text, text[:-1]]) == [text]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ('("a"', "never closed"),
        ('"a")', "never opened"),
        ('* "a"', "nothing to repeat"),
        ('"a"{1,2,3}', "no count"),
        ("(" * 5000 + ")" * 5000, "recursion"),
    ],
    ids=lambda text: text[:20],
)
def test_a_fault_is_named(body, reason):
    with pytest.raises(InvalidRequestError, match=reason):
        build_grammar(Structured(grammar=f"root ::= {body}"), None)
