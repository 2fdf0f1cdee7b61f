import collections
import dataclasses
import enum
import json
import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import vitrify
from vitrify.runtime import structure_json
from vitrify.runtime.structure import MAX_DEPTH, Structure, flatten, name_arguments, rebuild
from vitrify.runtime.structure_json import MAX_NODES

A, B, C = np.zeros(1), np.ones(2), np.ones(3)
Pair = collections.namedtuple("Pair", "left right")
Mode = enum.Enum("Mode", "fast exact")


@dataclasses.dataclass
class Box:
    corners: object
    label: str


def is_array(value):
    return isinstance(value, np.ndarray | torch.Tensor)


def through_json(value):
    leaves, node = flatten(value, "", is_array)
    structure = structure_json.from_json(
        structure_json.to_json(Structure({}, 0, node)), [], list(leaves)
    )
    return list(leaves), rebuild(structure.result, iter(leaves.values()))


def structure_of(function, *args, **kwargs):
    named, positional = name_arguments(function, args, kwargs)
    nodes = {name: flatten(value, name, is_array)[1] for name, value in named.items()}
    return Structure(nodes, positional, flatten(None, "", is_array)[1])


def assert_identical(actual, expected):
    assert [id(leaf) for leaf in actual] == [id(leaf) for leaf in expected]


def test_containers_and_constants_come_back_as_they_were():
    value = {"a": (A, [B, None]), 7: {"c": C}, "rest": [1, 1.0, True, "x", -math.inf, (), {}]}
    names, rebuilt = through_json(value)
    assert names == ["a.0", "a.1.0", "output.7.c"]
    assert repr(rebuilt) == repr(value)


def test_leaves_have_distinct_names():
    assert through_json(A)[0] == ["output"]
    assert through_json((A, B))[0] == ["output.0", "output.1"]
    assert through_json({"a.b": A, "a": {"b": B}})[0] == ["a.b", "a.b_"]


def test_classes_keep_their_names_and_fields_and_pickle():
    maximum = torch.ones(2).max(0)
    names, rebuilt = through_json(Pair(Box(A, "cat"), maximum))
    assert names == ["left.corners", "right.values", "right.indices"]
    for pair in (rebuilt, pickle.loads(pickle.dumps(rebuilt))):
        box, (values, indices) = pair
        assert (type(pair).__name__, type(box).__name__) == ("Pair", "Box")
        assert dataclasses.asdict(pair.left) == {"corners": A, "label": "cat"}
        assert (values, pair.right.indices) == (maximum.values, indices)


def test_a_model_output_reads_as_it_did():
    outputs = pytest.importorskip("transformers.modeling_outputs")
    original = outputs.BaseModelOutput(
        last_hidden_state=torch.ones(1), attentions=(torch.zeros(1),)
    )
    names, rebuilt = through_json(original)
    assert names == ["last_hidden_state", "attentions.0"]
    for output in (rebuilt, pickle.loads(pickle.dumps(rebuilt))):
        assert type(output).__name__ == "BaseModelOutput"
        assert list(output) == list(original)
        assert output.to_tuple() == output[:] == original.to_tuple()
        assert output[1] == output["attentions"] == output.attentions == original.attentions
        assert output.hidden_states is None
        assert not hasattr(output, "logits")


def test_an_unknown_object_is_refused_by_its_path():
    with pytest.raises(TypeError, match=r"'x\.0\.cache' is a set"):
        flatten([{"cache": set()}], "x", is_array)


def test_a_parameter_goes_by_position_or_by_name():
    structure = structure_of(lambda x, y, z=None: None, A, y=B)
    for leaves in (structure.bind((A, B), {}), structure.bind((), {"y": B, "x": A})):
        assert_identical(leaves, [A, B])


def test_a_position_never_means_another_parameter_than_in_the_model():
    structure = structure_of(lambda ids, mask=None, types=None: None, A, types=B)
    with pytest.raises(vitrify.InputError, match=r"program\(ids, \*, types\)"):
        structure.bind((A, B), {})


def test_variadic_parameters_are_named():
    structure = structure_of(lambda *xs, **more: None, A, B, mask=C)
    assert_identical(structure.bind((A,), {"mask": C, "xs_1": B}), [A, B, C])


def test_any_like_container_will_do_and_constants_may_be_left_out():
    structure = structure_of(lambda x, flag: None, Pair(Box(A, "cat"), {"b": B, "c": C}), True)
    assert_identical(structure.bind(([{"corners": A}, {"c": C, "b": B}],), {}), [A, B, C])


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((), {}, "input 'x' is missing"),
        (([A, {"b": B}],), {"x": A}, "input 'x' is given both"),
        (([A, {"b": B}],), {"y": A}, "no input 'y'"),
        (([A],), {}, "input 'x' must be a tuple or a list of 2, not a list of 1"),
        (([A, B],), {}, r"input 'x.1' must be a dict with the keys \['b'\]"),
        (([A, {}],), {}, "input 'x.1.b' is missing"),
        (([A, {"b": B, "c": C}],), {}, "input 'x.1' has no key 'c'"),
        (([A, {"b": B}], 2), {}, "input 'scale' was fixed at 1 by the export, and cannot be 2"),
        (([A, {"b": B}], 1.0), {}, "cannot be 1.0"),
        (([A, {"b": B}], B), {}, "cannot be a ndarray"),
        (([A, {"b": B}],), {"mode": Mode.exact}, "input 'mode' was fixed at 'Mode.fast'"),
        (([A, {"b": B}],), {"dtype": torch.int8}, "input 'dtype' was fixed at 'torch.float32'"),
    ],
)
def test_a_wrong_call_names_the_input(args, kwargs, message):
    example = ((A, {"b": B}), 1, Mode.fast, torch.float32)
    structure = structure_of(lambda x, scale, mode, dtype: None, *example)
    assert_identical(structure.bind(example, {}), [A, B])
    with pytest.raises(vitrify.InputError, match=message):
        structure.bind(args, kwargs)


def document(result, **changes):
    return json.dumps(
        {"parameters": [], "positional": 0, "result": result, "weights": [], **changes}
    )


NONE = {"kind": "constant", "value": None}


def nested(depth):
    return {"kind": "list", "items": [nested(depth - 1)]} if depth else NONE


def instance(kind, name, key):
    return {"kind": kind, "name": name, "keys": [key], "items": [NONE]}


BAD_DOCUMENTS = {
    "Expecting": "{",
    "'parameters' is missing": "[]",
    "recursion": "[" * 100_000,
    "does not match the outputs": document({"kind": "tensor"}),
    "does not match the inputs": document(NONE, parameters=[["x", {"kind": "tensor"}]]),
    "one name": document(NONE, parameters=[["x", NONE]] * 2),
    "out of range": document(NONE, positional=1),
    "'set' is unknown": document({"kind": "set"}),
    "wrong type": document({"kind": "constant", "value": []}),
    "do not match": document({"kind": "dict", "keys": ["a", "a"], "items": [NONE] * 2}),
    "deep": document(nested(MAX_DEPTH + 1)),
    "nodes": document({"kind": "list", "items": [NONE] * MAX_NODES}),
    "'a.B' cannot name": document(instance("dataclass", "a.B", "x")),
    "'x=1' cannot name": document(instance("dataclass", "A", "x=1")),
    "'__class__' cannot name": document(instance("record", "A", "__class__")),
    "underscore": document(instance("named_tuple", "A", "_x")),
}


@pytest.mark.parametrize("message", BAD_DOCUMENTS)
def test_a_bad_description_is_a_bad_file(message):
    with pytest.raises(vitrify.BadFile, match=message):
        structure_json.from_json(BAD_DOCUMENTS[message], [], [])


WORDS = st.sampled_from(
    ["a", "b", "self", "_x", "items", "get", "mro", "class", "inf", "", 0, None]
)
KINDS = ["constant", "non_finite", "token", "tuple", "dict", "named_tuple", "dataclass", "record"]


def nodes(items):
    members = {"name": WORDS, "value": WORDS, "keys": st.lists(WORDS, max_size=1)}
    return st.fixed_dictionaries(
        {"kind": st.sampled_from(KINDS), "items": st.lists(items, max_size=1), **members}
    )


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.recursive(st.just(NONE) | WORDS, nodes, max_leaves=3))
def test_a_description_is_refused_or_can_be_built(result):
    try:
        structure = structure_json.from_json(document(result), [], [])
    except vitrify.BadFile:
        return
    built = rebuild(structure.result, iter(()))
    assert repr(pickle.loads(pickle.dumps(built))) == repr(built)
