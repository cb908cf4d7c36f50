"""Seeded programs of nested statements and calls, with points at which they can be saved.

A program's `main` returns its outcome. It notes its side effects in the global `effects`, and at
each point calls the global `visit`, which a test sets.
"""

import random

PRELUDE = """
import functools, sys, traceback

effects = []

def note(*what):
    effects.append(what)
    return len(what)

def point(number):
    note("point", number)
    visit()
    note("after", number, repr(sys.exception()), sys._getframe(1).f_lineno)
    return number

class Failure(Exception):
    def __init__(self, code, *, origin):
        super().__init__(f"{code} from {origin}")

def history(error):
    lines = [line for _, line in traceback.walk_tb(error.__traceback__)]
    return repr(error), lines, error.__context__ and history(error.__context__)

class Block:
    def __init__(self, number, swallow):
        self.number, self.swallow = number, swallow
    def __enter__(self):
        return note("enter", self.number) + (point(-1) if self.number % 3 == 0 else 0)
    def __exit__(self, kind, error, trace):
        if self.number % 2:
            point(-2)
        note("exit", self.number, repr(error))
        return self.swallow

def decorated(function):
    def wrapper(*args, **kwargs):
        try:
            return function(*args, **kwargs) + 1
        finally:
            note("unwrapped")
    return wrapper

class Base:
    def method(self, function, a, *, b):
        return function(a, b)

class Caller(Base):
    def __init__(self, function=None, a=0):
        self.value = function(a, 1) if function else 0
    def __call__(self, function, a):
        return function(a, 2)
    def method(self, function, a, *, b):
        return super().method(function, a, b=b) + self.value
    @classmethod
    def shared(cls, function, a):
        return function(b=a, a=3)

def main():
    try:
        return f0(1, 2)
    except Exception as error:
        return history(error)
"""
CALLS = (
    "{f}({x}, {y})",
    "{f}({x}, b={y})",
    "{f}(*[{x}], **dict(b={y}))",
    "{f}({x}, *({y},))",
    "Caller().method({f}, {x}, b={y})",
    "Caller().method(*({f}, {x}), b={y})",
    "Caller()({f}, {x})",
    "Caller({f}, {x}).value",
    "Caller.shared({f}, {x})",
    "functools.partial({f}, b={x})({y})",
    "functools.partial({f}, {x}, {y})()",
    "functools.partial({f}, {x} + 1000)({y})",
    "decorated({f})({x}, b={y})",
)
EXPRESSIONS = (
    "({x} + {y}) % 97",
    "({x} if {y} % 2 else {z})",
    "({x} and {y} or {z})",
    "int({x} < {y} <= {z})",
    "max({x}, [{y}, *({z},)][1], key=abs)",
    "len('%s:%3s' % ({x}, f'{{a}}{{point(-3):3}}'))",
    "sum({{1: {x}, 2: {y}}}.values())",
    "sum([{x} + i for i in {items} if i != {y}])",
    "sum({{i: {x} for i in {items} for j in (0, 1)}}.values())",
    "len({{{x} + a for a in {items}}})",
    "(lambda c, d=b: c + d + {x})({y})",
    "note(0, {x})",
)
ITEMS = (
    "range(2)",
    "[a, b]",
    "(3, 4)",
    "b'xy'",
    "{1: a, 2: b}",
    "{1: a, 2: b}.values()",
    "map(ord, 'pq')",
    "reversed([5, b])",
)
FUNCTIONS = 3


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.count = 0
        self.callees = []

    def number(self):
        self.count += 1
        return self.count

    def expression(self, depth):
        choice = self.random.random()
        if depth <= 0 or choice < 0.3:
            return self.random.choice(["a", "b", "7", *[f"point({self.number()})"] * 2])
        parts = {name: self.expression(depth - 1) for name in "xyz"}
        if self.callees and choice < 0.6:
            return self.random.choice(CALLS).format(f=self.random.choice(self.callees), **parts)
        return self.random.choice(EXPRESSIONS).format(items=self.random.choice(ITEMS), **parts)

    def block(self, depth, in_loop):
        statements = (self.statement(depth, in_loop) for _ in range(self.random.randint(1, 2)))
        return ["    " + line for statement in statements for line in statement]

    def statement(self, depth, in_loop):
        choose, n, value = self.random.choice, self.number(), self.expression(2)
        if depth == 0:
            exits = [f"raise Failure({value}, origin={n})", f"return {value}"]
            exits += ["break", "continue"] * in_loop
            return choose(
                [
                    [f"a = {value}"],
                    [f"b += {value}"],
                    [f"a, b = b, {value}"],
                    [f"effects.append(({n}, {value}))"],
                    [f"note({n}, a, b, {value})"],
                    [f"if (a + b + {n}) % 2:", f"    {choose(exits)}"],
                ]
            )

        def body(loop=in_loop):
            return self.block(self.random.randrange(depth), loop)

        match self.random.randrange(9):
            case 0:
                return [f"for a in {choose(ITEMS)}:", *body(True), "else:", *body()]
            case 1:
                return [f"for i{n}, c{n} in enumerate('ab'):", f"    for c{n} in 'é€':"] + [
                    f"    {line}" for line in [f"    note(i{n}, c{n})", *body(True)]
                ]
            case 2:
                return [f"n{n} = 0", f"while (n{n} := n{n} + 1) < 3:", *body(True)]
            case 3:
                return [f"with Block({n}, {choose([True, False])}) as b:", *body()]
            case 4:
                handler = [f"except Failure as e{n}:", *body(), f"    note(history(e{n}))"]
                return ["try:", *self.failing(body()), *handler, *choose([[], ["    raise"]])]
            case 5:
                return ["try:", *self.failing(body()), "finally:", f"    note({n}, {value})"]
            case 6:
                closure = [f"def g{n}():", "    nonlocal a, b", f"    a += {value}", *body(False)]
                return [*closure, f"g{n}()", f"note(a, point({n}))", f"g{n}()"]
            case 7:
                group = [f"except* Failure as e{n}:", f"    note({value}, repr(e{n}))"]
                return ["try:", *self.failing(self.block(0, False)), *group]
        return [f"match {value} % 2:", "    case 0:", *[f"    {line}" for line in body()]]

    def failing(self, body):
        return [*body, "    if a % 3:", f"        raise Failure(a, origin={self.number()})"]


def source(seed):
    writer, lines = Writer(seed), [PRELUDE]
    for level in reversed(range(FUNCTIONS)):
        lines += ["@decorated"] * (writer.random.random() < 0.3)
        lines += [f"def f{level}(a, b):", *writer.block(FUNCTIONS - level, False)]
        last = writer.random.choice(CALLS) if writer.callees else "a + b"
        lines += ["    return point(0) + " + last.format(f=f"f{level + 1}", x="a", y="b")]
        writer.callees.append(f"f{level}")
    return "\n".join(lines) + "\n"
