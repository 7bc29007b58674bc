"""Constraints that are built to be expensive. Run as a module, it prints their cost to a server."""

import json
import resource
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harmony_guard.constraints import unenforced
from harmony_guard.protocol.constraint import Constraint, ConstraintKind
from harmony_guard.protocol.errors import SpecError
from tests.constraints.helpers import compile_text, walk

MEMORY_CAP = 2**30


def schema(**keywords):
    return "json_schema", json.dumps(keywords, separators=(",", ":"))


def chain(length, link):
    links = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}, i) for i in range(length)}
    return schema(**{"$ref": "#/$defs/d0", "$defs": {**links, f"d{length}": {"type": "integer"}}})


def rules(length, body):
    links = [f"r{i} ::= {body.format(f'r{i + 1}')}" for i in range(length)]
    return "grammar", "\n".join(["root ::= r0", *links, f'r{length} ::= "a"'])


def names(count):
    return {f"p{i}": {"type": "null"} for i in range(count)}


TAKEN = {
    "^.{1,500}$": schema(type="string", pattern="^.{1,500}$"),
    "enum of 10,000": schema(enum=[f"value {i}" for i in range(10_000)]),
    "enum of 3,000 in Chinese": schema(enum=[chr(0x4E00 + i) * 5 for i in range(3000)]),
    "oneOf 1,000 constants": schema(oneOf=[{"const": f"c{i}"} for i in range(1000)]),
    "500 optional properties": schema(type="object", properties=names(500)),
    "2,000 required properties": schema(properties=names(2000), required=list(names(2000))),
    "huge counts": schema(minItems=10**6, maxItems=10**30, minLength=10**6, maxLength=10**30),
    "doubling $refs": chain(40, lambda ref, _: {"properties": {"a": ref, "b": ref}}),
    "doubling allOf": chain(40, lambda ref, _: {"allOf": [ref, ref]}),
    "exponential automaton": ("regex", "(a|b)*a(a|b){40}"),
    "backtracking": ("regex", "(a+)+b"),
    "long repeat": ("grammar", 'root ::= [^"]{1,1000000}'),
}
REFUSED = {
    "enum of 100,000": schema(enum=[str(i) for i in range(100_000)]),
    "30,000 optional properties": schema(properties=names(30_000)),
    "2**40 cases": chain(40, lambda ref, i: {**ref, "anyOf": [{"minimum": i}, {"maximum": i}]}),
    "chain of $refs": chain(5000, lambda ref, _: ref),
    "chain of objects": chain(1000, lambda ref, _: {"type": "object", "properties": {"a": ref}}),
    "long constant": schema(const=list(range(50_000))),
    "wide by wide": schema(enum=list(range(50_000)), oneOf=[{"minimum": i} for i in range(1000)]),
    "2**20 classes of name": schema(patternProperties={chr(97 + i): {} for i in range(20)}),
    "pattern against length": schema(pattern="^(aa)+$", minLength=50_001, maxLength=50_001),
    "nested repeats": ("regex", "(.{0,100}){0,100}x"),
    "deep groups": ("regex", "(" * 5000 + "a" + ")" * 5000),
    "doubling rules": rules(60, '{0} {0} | ""'),
    "chain of rules": rules(3000, '"a" {}'),
    "deep grammar": ("grammar", "root ::= " + "(" * 30_000 + '"a"' + ")" * 30_000),
    "ambiguous grammar": ("grammar", 'root ::= "(" root ")" | root root root | [^x] | ""'),
}


def is_taken(name, constraint):
    started = time.thread_time()
    try:
        kind, source = constraint
        is_whole = not unenforced(Constraint(ConstraintKind(kind), source), name)
        compiled = compile_text(kind, source) if is_whole else None
    except SpecError:
        compiled = None
    print(f"{name:30} {time.thread_time() - started:5.2f} s  {'taken' if compiled else 'refused'}")
    if compiled:
        walk(compiled, 0, limit=30)
    return compiled is not None


if __name__ == "__main__":
    with ThreadPoolExecutor(1) as worker:
        worker.submit(is_taken, "start-up", schema()).result()
        if sys.platform == "linux":
            used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + MEMORY_CAP,) * 2)
        for name, constraint in (TAKEN | REFUSED).items():
            assert worker.submit(is_taken, name, constraint).result() == (name in TAKEN), name
