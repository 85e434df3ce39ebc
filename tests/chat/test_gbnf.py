"""Tests that a GBNF grammar accepts exactly its language, which the tests compute by expanding the rules."""

import itertools
import json
import random
import re

import pytest

from support.output_parser import (
    TOOL_CALL_END,
    TOOL_CALL_START,
    InvalidRequestError,
    accepts_text,
    feed_constraint,
    make_random_value,
    make_tool,
    parse_output,
    sample_outputs,
)

LETTERS = "abé"
MAX_LENGTH = 4
TEXTS = ["".join(text) for size in range(MAX_LENGTH + 1) for text in itertools.product(LETTERS, repeat=size)]

JSON_GRAMMAR = r"""
root ::= null | bool | number | text | list | map
null ::= "null"
bool ::= "true" | "false"
number ::= "-"? ("0" | [1-9] [0-9]*) ("." [0-9]+)? ([eE] [+-]? [0-9]+)?
text ::= "\"" character* "\""
character ::= [^"\\\x00-\x1f] | "\\" (["\\/bfnrt] | "u" [0-9a-f]{4})
list ::= "[" (root (", " root)*)? "]"
map ::= "{" (text ": " root (", " text ": " root)*)? "}"
"""


def concatenate_languages(prefixes, suffixes):
    return {a + b for a in prefixes for b in suffixes if len(a + b) <= MAX_LENGTH}


def generate_expression(rng, depth):
    """Returns a GBNF expression and a function that maps rule languages to its language, up to MAX_LENGTH."""
    kind = rng.randrange(6 if depth else 3)
    if kind == 0:
        text = rng.choice(TEXTS[:13])
        return f'"{text}"', lambda _: {text}
    if kind == 1:
        text, letters = rng.choice([("[a-b]", "ab"), ("[^a]", "bé"), (".", LETTERS), (r"[\u00e9]", "é")])
        return text, lambda _: set(letters)
    if kind == 2:
        name = rng.choice(["root", "other-1"])
        return name, lambda rules: rules[name]
    (first, expand_first), (second, expand_second) = (generate_expression(rng, depth - 1) for _ in range(2))
    if kind == 3:
        return f"({first} {second})", lambda rules: concatenate_languages(expand_first(rules), expand_second(rules))
    if kind == 4:
        return f"({first} | {second})", lambda rules: expand_first(rules) | expand_second(rules)
    quantifier, min_count, max_count = rng.choice(
        [("*", 0, 9), ("+", 1, 9), ("?", 0, 1), ("{2}", 2, 2), ("{1,2}", 1, 2), ("{2,}", 2, 9)]
    )

    def expand_repetition(rules):
        powers = list(itertools.accumulate([expand_first(rules)] * max_count, concatenate_languages, initial={""}))
        return set().union(*powers[min_count:])

    return first + quantifier, expand_repetition


@pytest.mark.parametrize("seed", range(3))
def test_random_grammars_accept_exactly_their_language(seed):
    rng = random.Random(seed)
    compiled_count = 0
    for _ in range(40):
        rules = {name: generate_expression(rng, 3) for name in ("root", "other-1")}
        grammar = "".join(f"{name} ::= {text}\n" for name, (text, _) in rules.items())
        languages, previous_languages = {name: set() for name in rules}, None
        while languages != previous_languages:
            languages, previous_languages = {name: rule(languages) for name, (_, rule) in rules.items()}, languages
        try:
            accepted_texts = {
                text for text in TEXTS if accepts_text(text, rng, grammar=grammar, check_masks=len(text) == 2)
            }
        except InvalidRequestError as error:
            assert "left recursion" in str(error) or "too ambiguous" in str(error), grammar
            continue
        compiled_count += 1
        assert accepted_texts == languages["root"], grammar
    assert compiled_count >= 15


def test_json_grammar_matches_json_module():
    rng = random.Random(1)
    for _ in range(40):
        text = json.dumps(make_random_value(rng), ensure_ascii=rng.random() < 0.5)
        assert accepts_text(text, rng, grammar=JSON_GRAMMAR), text
    samples = sample_outputs(2, 30, grammar=JSON_GRAMMAR, continues_prefill=True)
    assert len(samples) > 15
    for text, output in samples:
        json.loads(text)
        assert output["content"] == text


@pytest.mark.parametrize(
    ("grammar", "valid", "invalid"),
    [
        ('# a\nroot ::= # b\n  "#" |\r\n ( "a" # c\n "b"\n ) # d', ["#", "ab"], ["", " #", "\n#", "# "]),
        ('root ::= "a" # c\r\n\n  # d\n  | b\n| "c"\nb ::= "b"\n | "d"', ["a", "b", "c", "d"], ["", "ab"]),
        ('root ::= | "a" |', ["", "a"], ["aa"]),
        (r'root ::= "\x41\u00e9\U0001F375\t\\\"" [\[\]a-]', ['Aé🍵\t\\"]', 'Aé🍵\t\\"-'], ['Aé🍵\t\\"b']),
        ('root ::= "a"{ 1 , 2 }? "ab"{0}', ["", "aa"], ["aaa", "ab"]),
        ('root ::= "a"\nroot ::= "b"', ["b"], ["a"]),
        ("root ::= .{2}", ["🍵\n"], ["🍵", "abc"]),
        ('root ::= (("a"*)*)* "b"', ["a" * 300 + "b"], ["a"]),
        ('root ::= "(" root ")" | "(" root "]" | ""', ["(" * 200 + ")]" * 100], ["(" * 200 + ")" * 199]),
        ('root ::= [0-9]+ ("+" root)*', ["12+" * 60 + "1"], ["1+"]),
        ('root ::= line{1,50}\nline ::= [a-z]+ "\\n"?', ["ab" * 100], ["a\n" * 51]),
        ("root ::= [ab] root | [c]", ["ab" * 3000 + "c"], ["ab"]),
        (
            "root ::= <|tool_call_start|> !<[3]>* <[3]>",
            [f"{TOOL_CALL_START}a<{TOOL_CALL_START}{TOOL_CALL_END}"],
            [f"{TOOL_CALL_START}{TOOL_CALL_END}{TOOL_CALL_END}", f"a{TOOL_CALL_END}"],
        ),
        ("root ::= .*", ["<a>"], ["<|im_start|>", TOOL_CALL_START]),
    ],
)
def test_gbnf_syntax_accepts_only_matching_text(grammar, valid, invalid):
    for text in valid + invalid:
        assert accepts_text(text, grammar=grammar, check_masks=len(text) < 80) == (text in valid), text


@pytest.mark.parametrize("body", ["[a-z]*", "[a-y_]+ [0-9]", "[a-z ]{3}", '[^é]* "é"', "[A-Za-z]* [^ -~]*", "[^!]*"])
def test_token_mask_is_exact_for_tokens_with_shared_prefixes(body):
    stems = ["".join(letters) for letters in itertools.product("az", repeat=4)]
    tokens = [start + stem + end for stem in stems for start, end in zip("abcdefg", ["", *"Z9_ !é"], strict=True)]
    assert feed_constraint(["a", "b", *tokens], grammar=f"root ::= {body}", check_masks=True)["taken"] >= 2


def test_grammar_accepts_only_valid_utf8():
    for text in (b"\x80", b"\xc0", b"\xe0\x80", b"\xed\xa0", b"\xf4\x90", b"\xf5", b"\xc3a"):
        assert feed_constraint([text], grammar="root ::= .*")["taken"] == 0, text
    partial_character = feed_constraint([b"\xf0\x9f"], grammar='root ::= "🍵"?', check_masks=True)
    assert partial_character["taken"] == 1 and not partial_character["can_end"]


@pytest.mark.parametrize(
    ("grammar", "expected_error"),
    [
        ('a ::= "a"', 'line 1, column 1: the rule "root" is not defined'),
        ('root ::= "a"\n\nb ::= "é" missing', 'line 3, column 11: the rule "missing" is not defined'),
        ('root = "a"', "line 1, column 6: expected '::='"),
        ('| "b"', "line 1, column 1: expected the name of a rule"),
        ('root ::= "a" )', "line 1, column 14: expected the end of the line"),
        ('root ::= ("a"\n', "line 2, column 1: expected ')'"),
        ('root ::= "a', "line 1, column 10: this quote is not closed"),
        ("root ::= [a", "line 1, column 10: this bracket is not closed"),
        ("root ::= []", "line 1, column 10: no character matches this"),
        (r'root ::= "\q"', "line 1, column 11: unknown escape sequence"),
        (r'root ::= "\u12"', r"line 1, column 11: \u needs 4 hexadecimal digits"),
        ("root ::= *", "line 1, column 10: there is nothing to repeat"),
        ('root ::= "a"{3,2}', "line 1, column 13: the minimum repetition count exceeds the maximum"),
        ("root ::= <nothing>", "line 1, column 10: the model has no such token"),
        ("root ::= " + "(" * 1000, "line 1, column 74: groups are nested too deeply"),
        ('root ::= a\na ::= b? c "x"\nb ::= "b"\nc ::= "" a', 'line 2, column 1: the rule "a" can begin with itself'),
        ('root ::= "a" root root | ""', "the text has too many parses"),
        ('root ::= ("a"?){50000}', "the text has too many parses"),
        ('root ::= (("a"{999}){999}){999}', "too complex: compilation exceeded the limit"),
    ],
)
def test_invalid_grammar_is_rejected(grammar, expected_error):
    with pytest.raises(InvalidRequestError, match=re.escape(f"grammar: {expected_error}")):
        feed_constraint([], grammar=grammar)


def test_generation_fails_when_ambiguity_appears_after_long_prefix():
    grammar = 'root ::= "b"{3000} many\nmany ::= "a" many many many | ""'
    assert accepts_text("b" * 3000 + "a" * 20, grammar=grammar)
    with pytest.raises(InvalidRequestError, match="too ambiguous"):
        accepts_text("b" * 3000 + "a" * 2000, grammar=grammar)


def test_large_grammars_compile_and_match():
    words = [f"label {i}" for i in range(10000)]
    grammar = "root ::= " + " | ".join(json.dumps(word) for word in words)
    assert accepts_text("label 9999", grammar=grammar, check_masks=True) and not accepts_text(
        "label 10000", grammar=grammar
    )
    chain = "root ::= r0\n" + "".join(f'r{i} ::= r{i + 1} "b"?\n' for i in range(5000)) + 'r5000 ::= "a"'
    assert accepts_text("abb", grammar=chain)


def test_grammar_matches_long_text_after_state_cache_eviction():
    half = "".join(random.Random(0).choices("ab", k=12000))
    grammar = 'root ::= "a" root "a" | "b" root "b" | "-"'
    assert accepts_text(f"{half}-{half[::-1]}", grammar=grammar)
    assert not accepts_text(f"{half}-{half}", grammar=grammar)


def test_grammar_reports_forced_text():
    grammar = 'root ::= "Answer: " ("yes, très" | "no") "."?'
    assert feed_constraint([], grammar=grammar, continues_prefill=True)["forced"] == ""
    assert feed_constraint(["A"], grammar=grammar)["forced"] == "nswer:"
    assert feed_constraint(["Answer: y"], grammar=grammar)["forced"] == "es, très"


def test_reasoning_precedes_grammar_unless_grammar_has_think_tags():
    assert accepts_text("why</think>\n\nyes", grammar='root ::= "yes"', in_reasoning=True)
    assert accepts_text("<think>why</think>yes", grammar='root ::= "yes"')
    assert not accepts_text("<think>why</think>yes", grammar='root ::= "yes"', continues_prefill=True)
    for start_tag in ('"<think>"', ""):
        grammar = f'root ::= {start_tag} [a-z]{{2}} "</think>" "yes"'
        assert accepts_text("so</think>yes", grammar=grammar, in_reasoning=True)
        assert not accepts_text("why</think>yes", grammar=grammar, in_reasoning=True)


def test_grammar_output_is_verbatim_content():
    assert (
        parse_output(f" a {TOOL_CALL_START}b{TOOL_CALL_END}\n", grammar="root ::= .*")["content"]
        == f" a {TOOL_CALL_START}b{TOOL_CALL_END}\n"
    )
    assert parse_output("so</think>\n\na\n", grammar="root ::= .*", in_reasoning=True)["content"] == "a\n"


def test_prefill_is_continued_when_it_is_valid_grammar_prefix():
    options = {"grammar": 'root ::= "yes" | "no"', "continues_prefill": True}
    assert accepts_text("es", prefill="y", **options) and not accepts_text("yes", prefill="y", **options)
    assert accepts_text("yes", prefill="Answer: ", **options)


def test_grammar_is_rejected_with_tools_or_json_schema():
    with pytest.raises(InvalidRequestError, match="grammar cannot be used together with tools"):
        feed_constraint([], grammar='root ::= "a"', tools=[make_tool("f")])
    with pytest.raises(InvalidRequestError, match="grammar cannot be used together with json_schema"):
        feed_constraint([], grammar='root ::= "a"', json_schema={"type": "null"})
    assert accepts_text("a", grammar='root ::= "a"', json_schema={}, tools=[make_tool("f")], tool_choice="none")
    assert not feed_constraint([], grammar="", json_schema={})["constrained"]
