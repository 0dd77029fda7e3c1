"""Divides a recursive grammar between llguidance's lexer and its parser.

A mask costs far less inside a lexeme, so lexemes should be long. But the lexer goes on while any lexeme can take the
next byte, and never goes back. In `(spaces "\\n")`, where `spaces` may hold newlines, the last one would never come.
So a lexeme is cut wherever it could go on with a byte that could also start the next one.

Runs of letters are cut only as a last resort, since the parser would get items for each letter of each token in the
vocabulary, and overrun its limit. So a word takes the longest text that it can, as in a programming language, if what
follows is the same run again, or may also come after a blank.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import reduce
from operator import or_
from typing import NamedTuple

from culet.text.ebnf.syntax import CharSet, Choice, Concatenation, Literal, Node, Reference, Repeat, Rules
from culet.text.interrupts import poll

# The place before an item or a character, by its index. Between the rounds of a repeat, the index is 0.
Gap = tuple[Node, int]

_MAX_STEPS = 300_000  # Up to a second. llama.cpp's grammars for JSON and C need under 10,000.
_ALL_BYTES, _ASCII = (1 << 256) - 1, (1 << 128) - 1
_LETTERS = sum(1 << byte for byte in range(256) if byte > 127 or chr(byte).isalpha())
_BLANKS = sum(1 << byte for byte in b" \t\r\n")


class Lexemes:
    """What has no cut and no recursion inside it is whole, and neighbours that are whole form one lexeme."""

    def __init__(self, rules: Rules, cuts: frozenset[Gap]) -> None:
        self._cuts = cuts
        self._is_whole: dict[Node, bool] = {}
        self.whole_rules: set[str] = set()
        for name in rules.regular:
            if self.is_whole(rules.bodies[name]):
                self.whole_rules.add(name)

    def is_whole(self, node: Node) -> bool:
        if node not in self._is_whole:
            self._is_whole[node] = self._lacks_cuts(node)
        return self._is_whole[node]

    def ends_at(self, node: Node, index: int) -> bool:
        """Whether one lexeme ends in this gap and another begins."""
        if (node, index) in self._cuts:
            return True
        if isinstance(node, Concatenation):
            return not (self.is_whole(node.items[index - 1]) and self.is_whole(node.items[index]))
        return isinstance(node, Repeat) and not self.is_whole(node.item)

    def _lacks_cuts(self, node: Node) -> bool:
        poll()
        match node:
            case Literal(parts) | Concatenation(parts):
                return not any(self.ends_at(node, index) for index in range(1, len(parts)))
            case Choice(items):
                return all(map(self.is_whole, items))
            case Repeat(item, _, most):
                return self.is_whole(item) if most == 1 else not self.ends_at(node, 0)
            case Reference(name):
                return name in self.whole_rules
        return True


def find_lexemes(rules: Rules) -> Lexemes:
    """A grammar that is too large for the whole search gets the cuts that were found by then."""
    cuts = set[Gap]()
    if "root" not in rules.regular:
        with suppress(_TooLargeError, RecursionError):
            automaton, num_known = _Automaton(rules), -1
            while len(cuts) > num_known:  # A cut ends lexemes in new places, which others may overrun.
                num_known = len(cuts)
                cuts.update(automaton.overruns(Lexemes(rules, frozenset(cuts))))
    return Lexemes(rules, frozenset(cuts))


class _TooLargeError(Exception):
    pass


@dataclass(slots=True, eq=False)
class _State:
    targets: list["_State"] = field(default_factory=list)
    first_bytes: int = 0  # As bits, of the character that it reads, if any.
    gap: Gap | None = None
    starts: Repeat | None = None  # A round of it, which is the first unless this is also its gap.


_IN_WORD = _State()  # Joins the states that a letter leads to, or a character of a set that has letters and no blank.
_Edge = tuple[int, set[_State]]  # First bytes, and where they lead.


class _Follower(NamedTuple):
    """A character that needs the lexeme to end."""

    first_bytes: int
    blanks: int  # Those that may come before it.
    repeats: frozenset[Repeat]  # As in `_Ahead`.


@dataclass(slots=True)
class _Moves:
    """The characters that may be read next from one state."""

    targets: defaultdict[int, set[_State]] = field(default_factory=lambda: defaultdict(set))  # By first bytes.
    inside: defaultdict[Gap, int] = field(default_factory=lambda: defaultdict(int))  # Bytes that go on with a lexeme.
    runs: dict[Repeat, int] = field(default_factory=dict)  # Those of them that start a round of a run of letters.
    beyond: defaultdict[_Follower, set[_State]] = field(default_factory=lambda: defaultdict(set))


class _Ahead(NamedTuple):
    """What lies between one state and the next characters, wherever lexemes end."""

    readers: frozenset[_State]
    repeats: frozenset[Repeat]  # That the last character was a round of, or the head of, as in `[a-z] [a-z0-9]*`.


class _Automaton:
    """Accepts all that the grammar does, and more: a rule returns to any of its callers, and a count has no bounds."""

    def __init__(self, rules: Rules) -> None:
        self._rules, self._steps_left = rules, _MAX_STEPS
        self._inlined = {*rules.regular, *(name for name, count in rules.num_uses.items() if count == 1)}
        self._called: dict[str, tuple[_State, _State]] = {}  # The entry and the exit of each.
        self._unbuilt: list[str] = []
        self._ahead: dict[_State, _Ahead] = {}
        self._start = self._call("root", _State())
        while self._unbuilt:
            entry, end = self._called[name := self._unbuilt.pop()]
            entry.targets.append(self._build(rules.bodies[name], end))

    def overruns(self, lexemes: Lexemes) -> Iterator[Gap]:
        """Visits each set of states that one text can lead to, shortest texts first."""
        known: dict[_State, _Moves] = {}
        pending = deque([frozenset([self._start])])
        seen = set(pending)
        while pending:
            for state in (states := pending.popleft()) - known.keys():
                known[state] = self._moves(state, lexemes)
            moves = [known[state] for state in states]
            self._spend(sum(1 + len(each.inside) + len(each.beyond) * (1 + len(each.runs)) // 4 for each in moves))
            edges, beyond = _edges(moves, _IN_WORD in states)
            yield from (gap for each in moves for gap, first_bytes in each.inside.items() if first_bytes & beyond)
            fresh = set(self._successors(edges)) - seen
            seen |= fresh
            pending += fresh

    def _moves(self, origin: _State, lexemes: Lexemes) -> _Moves:
        moves, after_end = _Moves(), list[_State]()
        rounds: dict[_State, Repeat] = {}  # Those that may start without ending the lexeme.
        last_gaps: dict[_State, Gap | None] = {}

        def goes_on(state: _State) -> bool:
            if state.gap and lexemes.ends_at(*state.gap):
                after_end.append(state)
                return False
            if state.starts and (state.gap or last_gaps.get(state)):
                rounds[state] = state.starts
            for target in state.targets:
                last_gaps.setdefault(target, state.gap or last_gaps.get(state))
            return True

        for state in (inside := list(self._readers([origin], goes_on))):
            moves.targets[state.first_bytes].update(state.targets)
            if gap := last_gaps.get(state):
                moves.inside[gap] |= state.first_bytes
        for state, repeat in rounds.items():
            if repeat.most != 1 and (bits := self._bytes_after(state)) & _LETTERS:
                moves.runs[repeat] = bits
        under_way = [repeat for state, repeat in rounds.items() if state.gap]

        def is_needed(state: _State) -> bool:
            return not (state.starts and any(_absorbs(first, state.starts) for first in under_way))

        followers = list(self._readers(after_end, is_needed))
        blanks = [state for state in (*inside, *followers) if _separates(state.first_bytes)]
        # Text leaves its leading blanks to a repeat that takes only those.
        padding = _union(bits for bits in moves.inside.values() if rounds and not bits & ~_BLANKS)
        for state in followers:
            self._spend(len(blanks) // 16)
            first_bytes = state.first_bytes & ~(padding if state.first_bytes & _LETTERS else 0)
            before = _union(blank.first_bytes & _BLANKS for blank in blanks if state in self._after(blank).readers)
            moves.beyond[_Follower(first_bytes, before, self._after(state).repeats)].update(state.targets)
        return moves

    def _bytes_after(self, origin: _State) -> int:
        return _union(each.first_bytes for each in self._after(origin).readers)

    def _after(self, origin: _State) -> _Ahead:
        if origin not in self._ahead:
            repeats = set[Repeat]()

            def passes(state: _State) -> bool:
                match state.gap:
                    case (Repeat() as repeat, _) | (Concatenation([_, Repeat() as repeat, *_]), 1):
                        repeats.add(repeat)
                return True

            readers = frozenset(self._readers(origin.targets, passes))
            self._ahead[origin] = _Ahead(readers, frozenset(repeats))
        return self._ahead[origin]

    def _readers(self, origins: list[_State], may_pass: Callable[[_State], bool] = lambda _: True) -> Iterator[_State]:
        """The nearest states that read a character."""
        pending, seen = list(origins), set(origins)
        while pending:
            self._spend(1)
            if (state := pending.pop()).first_bytes:
                yield state
            elif may_pass(state):
                pending += (each for each in state.targets if each not in seen)
                seen.update(state.targets)

    def _successors(self, edges: list[_Edge]) -> Iterable[frozenset[_State]]:
        classes = {_ALL_BYTES: frozenset[_State]()}  # Of bytes that lead to the same states.
        for first_bytes, targets in edges:
            self._spend(1 + len(classes) // 16)
            for shared in [each for each in classes if each & first_bytes]:
                states = classes.pop(shared)
                self._spend((len(states) + len(targets)) // 16)
                classes[shared & first_bytes] = states | targets
                if rest := shared & ~first_bytes:
                    classes[rest] = states
        return classes.values()

    def _build(self, node: Node, then: _State) -> _State:
        """The state from which `node` is read, and which leads on to `then`."""
        self._spend(4)
        match node:
            case CharSet():
                return _State([then], _first_bytes(node))
            case Reference(name):
                return self._build(self._rules.bodies[name], then) if name in self._inlined else self._call(name, then)
            case Choice(items):
                return _State([self._build(item, then) for item in items])
            case Repeat(item, least, most):
                end = then if most == 1 else _State([then])
                start = self._build(item, end)
                if most != 1:
                    end.targets.append(_State([start], gap=(node, 0), starts=node))
                first = _State([start], starts=node)
                return first if least else _State([first, then])
        parts = node.items if isinstance(node, Concatenation) else [CharSet(((c, c),), False) for c in node.text]
        for index in reversed(range(len(parts))):
            then = self._build(parts[index], then)
            then = _State([then], gap=(node, index)) if index else then
        return then

    def _call(self, name: str, then: _State) -> _State:
        if name not in self._called:
            self._called[name] = _State(), _State()
            self._unbuilt.append(name)
        entry, end = self._called[name]
        end.targets.append(then)
        return entry

    def _spend(self, num_steps: int) -> None:
        poll()
        self._steps_left -= num_steps
        if self._steps_left < 0:
            raise _TooLargeError


def _edges(moves: list[_Moves], is_in_word: bool) -> tuple[list[_Edge], int]:
    """Of a set of states, and the bytes for which a lexeme must be able to end."""
    runs = {run: bits for each in moves for run, bits in each.runs.items()}
    inside = [(node, bits) for each in moves for (node, _), bits in each.inside.items() if bits & _LETTERS]
    word_bytes = _union(bits for node, bits in inside if is_in_word or isinstance(node, Repeat))
    edges, beyond = [edge for each in moves for edge in each.targets.items()], 0
    for (first_bytes, blanks, repeats), targets in (pair for each in moves for pair in each.beyond.items()):
        if blanks & ~word_bytes:  # A blank can end the word first, so the word may keep these bytes.
            first_bytes &= ~word_bytes
        edges.append((first_bytes, targets))
        # A run also keeps what would only start it again.
        beyond |= first_bytes & ~_union(runs[run] for run in repeats & runs.keys() if run.least < 2)
    letters = _union(bits for bits, _ in edges if bits & _LETTERS and not bits & _BLANKS)
    return [*edges, (letters, {_IN_WORD})], beyond


def _separates(first_bytes: int) -> bool:
    return bool(first_bytes & _BLANKS and not first_bytes & _LETTERS)


def _union(sets: Iterable[int]) -> int:
    return reduce(or_, sets, 0)


def _absorbs(first: Repeat, second: Repeat) -> bool:
    """Whether nothing is lost if a repeat takes all the text of one that directly follows it."""
    if first.most is not None or second.least:
        return False
    if isinstance(first.item, CharSet) and isinstance(second.item, CharSet) and first.item != second.item:
        return not _first_bytes(second.item) & ~(_first_bytes(first.item) & _ASCII)
    return first.item == second.item


def _first_bytes(chars: CharSet) -> int:
    """In UTF-8. The lexer decides on the first, so it takes é and è for one."""
    bits = 0
    for span in chars.spans:
        low, high = sorted(char.encode(errors="surrogatepass")[0] for char in span)
        bits |= (2 << high) - (1 << low)
    return _ALL_BYTES & ~(bits & _ASCII) if chars.is_negated else bits
