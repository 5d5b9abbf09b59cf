"""A GBNF grammar means what it means to llama.cpp, which matches one character at a time."""

import re
from itertools import product

import pytest

from tests.structured.walks import THINK, accepts, matchers

SUMS = r"""
root ::= (sum "=" gap word "\n")+
sum  ::= word ("+" word)* | "(" sum ")" gap
word ::= [a-z] [a-z0-9]* gap
gap  ::= [ \n]*
"""
# A grammar, texts that are in it, and texts that are not.
CASES = [
    ('root ::= body "."\nbody ::= [^\\n]+', ["a.", "a.b."], [".", "a"]),
    ('root ::= body "." | "(" root ")"\nbody ::= [^\\n]+', ["a.", "(a.b.)"], ["(a)"]),
    (SUMS, ["a=b\n", "(a+b) = c \n\nd=e\n"], ["a=b"]),
    ('root ::= "ab" "c" | "a" "bd" | "[" root', ["abc", "abd", "[abd"], ["ab"]),
    (r'root ::= "d\u00e9faut" "\U0001F680" "\x41\xe9"', ["défaut🚀Aé"], []),
    (r"root ::= [\u0430-\u044f]+ [\U0001F600-\U0001F64F]", ["яа🙂"], ["a🙂"]),
    (r'root ::= "\t\r\n\\\"\[\]\-\x00\x7f"', ['\t\r\n\\"[]-\0\x7f'], []),
    (r"root ::= [a\-c] [-x] [x-] [\]\[^/&&~~]", ["---&", "cxx/", "a-x^"], ["b--&"]),
    (r"root ::= [^\x00-\u00ff] [^z-a]", ["яz"], ["éz"]),
    ("root ::= . .", ["\n🚀"], ["a"]),
    ('root ::= "ab"{2} "c"{ 1 , 2 } "d"{1,} "e"{0}', ["ababcd", "ababccddd"], ["abbcd", "ababcde"]),
    ('root ::= "a"{2}? "b"+*', ["", "aa", "bb"], ["a"]),
    ('start ::= "a"\nroot ::= start aB a-b\naB ::= "b"\na-b ::= "c"', ["abc"], ["acc"]),
    ('# one\r\nroot ::= # two\r\n "#" ( # three\n "a"\n | "b" ) |\n "c" # four', ["#b", "c"], []),
    ('root ::= | "a" ""', ["", "a"], ["aa"]),
    ('root ::= "a"\nroot ::= "b"', ["b"], ["a"]),
    ("root ::= ([ab] root)?", ["", "ab" * 1100], ["c"]),
    ('root ::= <think> !<think>* <[257]> "a"', [[THINK, 98, THINK, 97]], ["<think>"]),
]


@pytest.mark.parametrize(("grammar", "inside", "outside"), CASES)
def test_what_a_grammar_allows(grammar, inside, outside):
    new_matcher = matchers(grammar=grammar)
    assert [text for text in inside if not accepts(new_matcher, text)] == []
    assert [text for text in outside if accepts(new_matcher, text)] == []


@pytest.mark.parametrize("recursion", ["", ' | "(" root ")"'])
@pytest.mark.parametrize(
    ("rule", "pattern"),
    [
        ('[ab]* "a" [ab]', "[ab]*a[ab]"),
        ('("a" | "ab")+ "b"? "ba"', "(a|ab)+b?ba"),
        ('"a"{0,3} ("aa" | "b"){1,2}', "a{0,3}(aa|b){1,2}"),
    ],
)
def test_the_language_is_exact(rule, pattern, recursion):
    new_matcher = matchers(grammar=f"root ::= x{recursion}\nx ::= {rule}")
    for text in ("".join(letters) for size in range(6) for letters in product("ab", repeat=size)):
        assert accepts(new_matcher, text) == bool(re.fullmatch(pattern, text)), text


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ('root ::= "a"\nx ::= "\\d"', "line 2 .* a known escape"),
        ('root ::= "\\u12"', "a known escape"),
        ('root ::= "a', "needs a character"),
        ('root ::= ("a"', r"needs \)"),
        ('root ::= "a"{3,2}', "at least 3"),
        ("root ::= *", "the end of the rule"),
        ("root ::= missing", "no rule named 'missing'"),
        ('other ::= "a"', "no rule named 'root'"),
        ("root ::= <unknown>", "no special token"),
        ("root ::= " + "(" * 5000, "too long a chain"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_grammar_is_refused_with_its_cause(grammar, cause):
    with pytest.raises(ValueError, match=cause):
        matchers(grammar=grammar)
