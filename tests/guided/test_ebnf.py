"""An EBNF grammar allows only the texts that it derives, and all of them but where docs/tools.md says otherwise."""

import itertools

import pytest
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from culet import StructuredOutputsParams as Structured
from culet.engine.grammar.compiler import _Tokens
from culet.errors import InvalidRequestError
from culet.text.ebnf import lexemes
from culet.text.ebnf.lark import ebnf_to_lark
from culet.text.ebnf.syntax import is_ebnf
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
    ('root ::= x y\ny ::= x z "\\n"\nx ::= [a-f]{2}\nz ::= "1" [ \\n]* | "(" z ")"', ["abcd1\n"], ["abc1\n"]),
    ('root ::= (word | "{" root "}")+\nword ::= [a-z]{3,5}', ["abcdef"], ["ab"]),
    ('root ::= "(let" nested | "(" " "* [a-z]+ "!" nested' + NESTED, ["(let()", "(lambda!", "( let!"], ["(lambda"]),
    ('root ::= [a-z]+ " "* ([a-z]+ " "*)? "in" nested' + NESTED, ["a in", "a b in()", "a in in"], ["in"]),
    ('root ::= "<" item "," item ">"\nitem ::= [^<>]+ | root', ["<a,b>", "<a,b,<c,d>>"], ["<ab>"]),
    ('root ::= [^]* "x"{0} "." nested' + NESTED, ["a.b.()", "."], ["a"]),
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


SENTENCES = "The user wants to know about it, so I should look that up. " * 6
WORDS = "\nid ::= [a-zA-Z_] [a-zA-Z0-9_]*\nws ::= [ \\n]*\ntext ::= [^<]+"
SQL = """root ::= "SELECT" ws id ws "FROM" ws table (ws "WHERE" ws test)? (ws "ORDER BY" ws id)?
table ::= id (ws id)? | "(" root ")" ws id
test ::= id ws "<" ws [0-9]+ | test ws ("AND" | "OR") ws test | "NOT" ws test"""


@pytest.fixture(scope="module")
def many_tokens():
    """As in a real vocabulary, a mask then tries thousands of ways to go on with a word."""
    words = ["".join(chars) for chars in itertools.product("abcdefghilmnorstuw ", repeat=4)]
    words += map("".join, itertools.product("aest", repeat=8))
    tokens = [*(bytes([byte]) for byte in range(256)), *map(str.encode, words), b"<eos>"]
    return LLTokenizer(TokenizerWrapper(_Tokens(tokens, [len(tokens) - 1], len(tokens) - 1)))


@pytest.mark.parametrize(
    ("grammar", "text"),
    [
        ('root ::= id | "(" (root " "?)* ")"', "(define (factorial number))"),
        ('root ::= (id "=" value ws)+\nvalue ::= id | "(" value ")"', "total=price\nresult=total\n"),
        ('root ::= ([a-zA-Z] [a-zA-Z ,.]* | "*" root "*")+', SENTENCES),
        ('root ::= "<p>" ws (text | root)* ws "</p>" ws', f"<p> {SENTENCES}<p>a</p></p>"),
        ('root ::= "Thought:" ws [^\\n]+ ws "Action:" ws nested' + NESTED, f"Thought: {SENTENCES}\nAction: ()"),
        ('root ::= "<" chars ">"\nchars ::= "" | [^>] chars', f"<{SENTENCES}>"),
        ("root ::= [^<] root?", SENTENCES),
        (SQL, "SELECT customer FROM orders WHERE NOT total < 5 OR weight < 2 ORDER BY total"),
    ],
    ids=["lists", "statements", "emphasis", "markup", "thought", "tail", "optional tail", "sql"],
)
def test_masks_within_words_stay_within_the_parsers_limits(many_tokens, grammar, text):
    matcher = LLMatcher(many_tokens, build_grammar(Structured(grammar=grammar + WORDS), None).source, log_level=0)
    for token_id in *text.encode(), many_tokens.eos_token:
        assert matcher.compute_bitmask()[token_id // 8] >> token_id % 8 & 1, matcher.get_error()
        matcher.consume_token(token_id)


def test_a_loop_copies_a_rules_head_only_once():
    tails = " | ".join(f'"{index}"' for index in range(50))
    grammar = f'root ::= "head" (root | {tails})'
    assert ebnf_to_lark(grammar).count('"head"') == 2
    assert allowed(grammar, ["head7", "headhead49", "head", "7"]) == ["head7", "headhead49"]


def test_rules_may_end_in_carriage_returns_alone():
    grammar = '# A comment.\rroot ::= "a" rest\rrest ::= "b"'
    assert is_ebnf(grammar) and allowed(grammar, ["a", "ab"]) == ["ab"]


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
