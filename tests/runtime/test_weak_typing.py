"""Which tensors of a parsed network are fp16. The declared types are those that TensorRT 8.5's parser logs."""

from types import SimpleNamespace

from migrate.runtime.backends.weak_typing import carrying_fp16, fp16_tensors


def network(text, **declared):
    """Each line is `outputs = TYPE inputs`. A CAST is an identity with a stated type, as before TensorRT 8.6."""

    def tensors(names):
        return [SimpleNamespace(name=n, dtype=SimpleNamespace(name=declared.get(n, "FLOAT"))) for n in names]

    def layer(line):
        outputs, (kind, *inputs) = (side.split() for side in line.split("="))
        return SimpleNamespace(
            name=outputs[0],
            type=SimpleNamespace(name=kind.replace("CAST", "IDENTITY")),
            output_type_is_set=lambda _: kind == "CAST",
            num_inputs=len(inputs),
            num_outputs=len(outputs),
            get_input=tensors(inputs).__getitem__,
            get_output=tensors(outputs).__getitem__,
        )

    return [layer(line) for line in text.strip().splitlines()]


def test_fp16_reaches_from_cast_to_cast():
    text = """
        a = CAST x
        b = CONVOLUTION a
        c = IDENTITY b
        d = CONVOLUTION c
        e = CAST d
        island = REDUCE e
        f = CAST island
        g = CONVOLUTION f
        y = CAST g
    """
    assert fp16_tensors(network(text, a="HALF", f="HALF")) == set("abcdfg")


def test_the_zeros_that_the_parser_gives_an_fp16_loop_are_fp16():
    text = """
        zeros = CONSTANT
        state = RECURRENCE zeros following
        weights = CONSTANT
        following = MATRIX_MULTIPLY state weights
        y = CAST following
    """
    assert fp16_tensors(network(text, weights="HALF")) == {"zeros", "state", "weights", "following"}


def test_booleans_and_indices_pass_no_precision_on():
    text = """
        a = CAST x
        mask = ELEMENTWISE a a
        best index = TOPK a
        chosen = SELECT mask x x
        y = GATHER chosen index
    """
    assert fp16_tensors(network(text, a="HALF", mask="BOOL", index="INT32")) == {"a", "best"}


def test_only_the_state_that_fp16_layers_compute_is_left_unpinned():
    text = """
        state = RECURRENCE zeros following
        best = RECURRENCE first better
        a = CAST state
        b = MATRIX_MULTIPLY a weights
        c = CAST b
        following = IDENTITY c
        better = ELEMENTWISE best c
        last = LOOP_OUTPUT state
        every = LOOP_OUTPUT following steps
        largest = LOOP_OUTPUT best
    """
    layers = network(text, a="HALF", weights="HALF")
    assert carrying_fp16(layers, fp16_tensors(layers)) == {"state", "last", "every"}
