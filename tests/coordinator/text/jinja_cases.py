"""Small templates that between them use every construct we support, and random ones."""

import random

VARIABLES = {
    "s": " Héllo, wörld 🌲 it's-a\ttest\u3000\n",
    "odd": "\x00\x08\x0c\x1f\x7f\x85\xa0\u200b\u2028\U000e0001\\\"'",
    "n": [3, 1, 2, 1],
    "d": {"b": 1, "A": [None, True, 2.0], "items": {}, "c": "x'y"},
    "people": [{"name": "b", "age": 30}, {"name": "A", "age": 30, "pet": {"kind": "cat"}}],
    "floats": [0.1, 1e16, 1e15, 1.5e-5, 1e-4, -0.0, 1e100, 123456789.125, 5e-324],
    "huge": 2**64 - 1,
}

# One expression a line. Each must render, and alike.
EXPRESSIONS = r"""
s, odd, n, d, floats, huge, (), (1,), none, True, missing
[s, odd, d, floats, huge]|tojson
[odd, s]|tojson(ensure_ascii=true), d|tojson(indent=2), {1: 2, none: []}|tojson(indent='\t')
d|tojson(sort_keys=true, separators=(',', ':')), d|tojson(indent=0)
'a\n\t\\\'\x41\u00e9\U0001F332\101' "b", {'a': {'b': 1}}, {'a': 1, 'a': 2}
1_000, 1.5e3, 2E-2, n.0, [[1, 2]].0.1, -n[0], +1, -2 ** 2, 2 ** 3 ** 2, 2 ** -1
7 // 2, -7 // 2, 7 % -2, -7 % 2, 7 / 2, 7.5 // 2, -7.5 % 2, true + 1, 1 + 2 * 3 - 4
1 ~ 2 * 3 ~ none ~ missing, 'ab' * 2, 2 * [1], n + n, (1,) + (2,), 'a' * -1
1 < 2 < 3, 1 < 3 < 2, 'a' <= 'b', [1, 2] > [1], 1 == 1.0, n != n, (1,) == [1], 2 >= 2
'é' in s, 4 not in n, 'b' in d, 1 in missing, not 1 in n, d == dict(d), missing == missing
0 or 'a', 1 and [], none or missing, 'x' if 0, 1 if 0 else 2 if 0 else 3
s[2], s[-1], s[1:5], s[::-1], s[5:1], s[99], n[1:], n[:-1], n[::2], n[-9:9], n[3:0:-2], n[9]
d.b, d['items'], d.items is callable, d.z, none.z, d.get('z'), d.get('z', 1), d.get('b')
d.items()|list, d.keys()|list, d.values()|list, d|items|list, missing|items|list, d|list
s.strip(), s.lstrip(), s.rstrip(), s.strip(' H\n'), 'ééaé'.strip('é'), s|trim, 1|trim
s.split(), s.split(none, 1), s.split('l'), s.split('l', 1), s.rsplit('l', 1), ''.split(',')
'a\r\nb\n\nc\u2028'.splitlines(), 'a\nb'.splitlines(true), 'aaa'.rsplit('aa')
s.upper(), s.lower(), s.title(), s|title, 'éA b'.capitalize(), 'aB'|capitalize, 'ß'|upper
s.startswith(' H'), s.endswith(('x', '\n')), s.removeprefix(' H'), s.removesuffix('x')
s.find('w'), s.rfind('l'), s.find('z'), s.index('🌲'), s.count('l'), n.count(1), n.index(2)
s.replace('l', 'L'), s.replace('l', '', 1), 'aé'.replace('', '-'), 121|replace(1, 3)
'-'.join(['a', 'b']), '{} {{{}}} {x}'.format(1, 'a', x=n), '{1}{0}'.format(1, 2), ' '.isspace()
'%s%%%d' % ('a', 1), '%s' % n, '%s-%s'|format(1, 2)
s|length, d|count, missing|length, n|first, n|last, []|first, 'ab'|list, d|first
n|sort, n|sort(reverse=true), n|unique|list, n|min, n|max, n|sum, n|reverse|list, s|reverse
people|sort(attribute='name'), people|sort(attribute='age', reverse=true), d|dictsort
d|dictsort(true), {'a': 2, 'b': 1}|dictsort(by='value'), people|sum(attribute='age')
people|map(attribute='pet')|list, people|map(attribute='x', default=0)|list, n|map('string')|list
people|selectattr('pet')|map(attribute='pet.kind')|join, people|join(', ', attribute='name')
people|rejectattr('name', 'eq', 'b')|list, n|select('odd')|list, n|reject('in', [1])|list
[0, 1]|select|list, none|select|list, 'true' if []|select else 'false'
missing|default('a'), none|d('a'), ''|default('a', true), missing|default
'12'|int, '1.9'|int, 'x'|int(7), -1.9|int, none|int, '1.5'|float, 2|float, 'x'|float, -3|abs
2.5|round, 2.675|round(2), 3|round, none|string, 'a\n\nb\n'|indent(2), 'a\n\nb'|indent('>', 1, 1)
'<'|safe + '<' + '"'|safe ~ ('<'|safe ~ '<') ~ '<&\''|e
n is sequence, d is mapping, s is iterable, 1 is iterable, missing is iterable, s is string
true is number, true is integer, 1 is boolean, 1.0 is float, 0 is false, true is true
(6 is divisibleby 3), 2 is even, (none is sameas none), 0 is sameas(false), 2 is gt(1)
none is not none, missing is undefined, 'a' is lower, 'a' is upper, (1 is in n)
range(3)|list, range(1, 9, 3)|list, range(3, 0, -1)|list, dict(a=1), dict([('a', 1)], b=2)
strftime_now('%Y')|length, namespace(a=1).a, namespace({'a': 1})['a']
""".strip().splitlines()

STATEMENTS = [
    "{% for x in n %}{{ loop.index, loop.index0, loop.first, loop.last, loop.length,"
    " loop.revindex, loop.revindex0, loop.previtem, loop.nextitem, loop.cycle(1, 2) }}{% endfor %}",
    "{% for x in n if x > 1 %}{{ x, loop.last }}{% else %}none{% endfor %}",
    "{% for x in missing %}{% else %}none{% endfor %}",
    "{% for x in n %}{% break %}{% else %}else{% endfor %}",
    "{% for x in n %}{% if x == 1 %}{% continue %}{% elif x == 2 %}{% break %}{% endif %}"
    "{{ x }}{% endfor %}",
    "{% for a, (b, c) in [(1, 'xy')] %}{{ a, b, c }}{% endfor %}{% set a, b = 1, 2 %}{{ b }}",
    "{% set y = 0 %}{% for x in n %}{{ y }}{% set y = x %}{{ y }}{% endfor %}{{ y }}{{ x }}",
    "{% set ns = namespace(t=0) %}{% for x in n %}{% set ns.t = ns.t + x %}{% endfor %}{{ ns.t }}",
    "{% set t | upper | trim %} a{% set u %}b{% endset %}{{ u }} {% endset %}{{ t }}{{ u }}",
    "{% filter upper | replace('A', 'b') %}a{% endfilter %}",
    "{% generation %}{% set g = 1 %}a{{ g }}{% endgeneration %}{{ g }}",
    "{% macro f(a, b=a + 1, c=none) %}{{ a, b, c, late }}{% endmacro %}{% set late = 1 %}"
    "{{ f(1) }}{{ f(1, c=2) }}{% for late in n %}{{ f(b=0) }}{% endfor %}",
    "{% macro f(k) %}{{ k }}{{ f(k - 1) if k }}{% endmacro %}{{ f(20)|length }}",
    "a {% raw %}\n {{ b }} {% if %}\n  {% endraw %}\n c {%- raw -%} d {%- endraw -%} e",
    "a\r\n  {% if true %}\r\nb\rc\n{% endif %}\n\n",
    "{% if false %}{{ 1|unknown }}{% endif %}{ {{ '}}' }} }",
]

_SPACE = ["", "", " ", "\n", " \n ", "\t", "\n\n", "x", "\n x ", "\u00a0"]


def random_layout(rng: random.Random, depth: int = 2) -> str:
    """Tags with every kind of whitespace control, between every kind of space."""

    def tag(kind: str, inside: str) -> str:
        close = "}" if kind == "{" else kind
        before = rng.choice(["", "", "-", "+"])
        after = rng.choice(["", "", "-"] + ["+"] * (kind != "{"))
        return f"{rng.choice(_SPACE)}{{{kind}{before} {inside} {after}{close}}}{rng.choice(_SPACE)}"

    parts = [tag("{", "1"), tag("#", "note"), tag("%", "set a = 1")]
    if depth:
        parts.append(tag("%", "if 1") + random_layout(rng, depth - 1) + tag("%", "endif"))
    return "".join(rng.choices(parts, k=rng.randint(1, 3)))


_ATOMS = ["0", "1", "-3", "2.5", "true", "none", "missing", "s", "'l'", "''", "n", "[]", "people"]
_BINARY = ["+", "-", "*", "//", "~", "==", "!=", "<", ">=", "in", "not in", "and", "or"]
_SUFFIXES = ["|length", "|list", "|string", "|tojson", "|trim", "|first", "[-1]", ".name"]


def random_expression(rng: random.Random, depth: int = 3) -> str:
    if depth == 0 or rng.random() < 0.25:
        return rng.choice(_ATOMS)
    a, b, c = (random_expression(rng, depth - 1) for _ in range(3))
    return rng.choice(
        [
            f"{a} {rng.choice(_BINARY)} {b}",
            f"({a} {rng.choice(_BINARY)} {b})",
            f"(({a}){rng.choice(_SUFFIXES)})",
            f"(({a}) if s else 0)[1:]",  # Jinja forgives a bad slice of a constant.
            f"(not {a})",
            f"({a} if {b} else {c})",
            f"[{a}, {b}]",
        ]
    )
