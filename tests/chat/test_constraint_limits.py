"""At a resource limit, the constraint is exact or fails the request; it never alters the output."""

import itertools
import json
import random
import string

import pytest

from support.output_parser import InvalidRequestError, accepts_text, feed_constraint, make_response_format
from support.schemas import make_closed_object


@pytest.mark.parametrize(("keyword", "branch_count"), [("anyOf", 1000), ("oneOf", 300)])
def test_constraint_accepts_last_of_many_branches(keyword, branch_count):
    schema = {
        keyword: [make_closed_object(size={"type": "integer"}, kind={"const": f"k{i}"}) for i in range(branch_count)]
    }
    text = json.dumps({"size": 1, "kind": f"k{branch_count - 1}"})
    assert accepts_text(text, random.Random(0), json_schema=schema)


def test_token_mask_is_exact_for_many_branches():
    schema = {"anyOf": [make_closed_object(**{chr(0x100 + index): {"type": "null"}}) for index in range(300)]}
    assert feed_constraint(['{"', chr(0x100 + 299)], json_schema=schema, check_masks=True)["taken"] == 2


def test_constraint_fails_when_nesting_exceeds_limit():
    assert accepts_text("[" * 64 + "]" * 64, json_schema={})
    with pytest.raises(InvalidRequestError, match="more than 64 levels"):
        accepts_text("[" * 65 + "]" * 65, json_schema={})


@pytest.mark.parametrize("grammar", ['root ::= s\ns ::= [a-z] s [a-z]? | ""', "root ::= [a-z] root [a-z] | [a-z]*"])
def test_constraint_fails_when_ambiguity_exceeds_limit(grammar):
    assert accepts_text("a" * 20, grammar=grammar)
    with pytest.raises(InvalidRequestError, match="too ambiguous"):
        accepts_text("a" * 3000, grammar=grammar)


def test_constraint_fails_when_prefill_is_too_ambiguous():
    schema = {"anyOf": [{"items": {"$ref": "#"}, "maxItems": size} for size in range(1, 9)]}
    with pytest.raises(InvalidRequestError, match="too ambiguous"):
        feed_constraint([], response_format=make_response_format(schema), prefill="[" * 9, continues_prefill=True)


def test_token_mask_is_exact_for_long_word_list():
    words = ["".join(letters) for letters in itertools.product(string.ascii_lowercase[:10], repeat=4)]
    grammar = 'root ::= ":" (' + " | ".join(json.dumps(word + "xyz") for word in words) + ")"
    pieces = [":", "!", *(word + "xyz" for word in words)]
    assert feed_constraint(pieces, grammar=grammar, check_masks=True)["taken"] == 1
