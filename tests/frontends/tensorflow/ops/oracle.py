"""Convert a drawn graph as the pipeline does, and ask TensorFlow what it should give."""

from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from migrate.errors import ConversionError
from migrate.events import Log
from migrate.frontends.model import RejectedError
from migrate.frontends.read import read
from migrate.frontends.tensorflow.library import tf, v1
from migrate.frontends.tensorflow.safety.allowed import called_nodes
from migrate.options import Options
from migrate.pipeline.targeting import rewritten
from migrate.targets import OPSETS, RTX, Target
from rewrites import driver
from rewrites.ir.graph import Graph
from rewrites.ir.serialise import to_model
from rewrites.legalise.steps import legalise
from rewrites.order import DEFAULT
from tests.frontends.tensorflow.ops.drawing import Case
from tests.frontends.tensorflow.ops.trials import Trial


@dataclass
class Drawn:
    case: Case
    graph: v1.GraphDef
    outputs: list[str]

    def describe(self):
        def text(node):
            attrs = {key: " ".join(str(value).split())[:60] for key, value in node.attr.items()}
            if node.op == "Const":
                value = tf.make_ndarray(node.attr["value"].tensor)
                return f"{node.name}={value.tolist() if value.size <= 12 else list(value.shape)}"
            return f"{node.name}={node.op}({', '.join(node.input)}){attrs}"

        small, *_, large = self.case.samples
        inputs = [f"{name}: {x.dtype}{list(x.shape)}..{list(large[name].shape)}" for name, x in small.items()]
        nodes = [text(node) for node in self.graph.node if node.op != "Placeholder" and node.name not in self.outputs]
        return "; ".join([*inputs, *nodes])[:1500]

    def converted(self):
        try:
            return convert(self.graph, self.case.samples, self.outputs, self.case.tolerance or 0.0, self.describe())
        except RejectedError:
            reject()

    def trial(self):
        return self.converted().trial()


@dataclass
class Converted:
    """A graph before any target's rewrites, with what it should give."""

    graph: Graph
    samples: list
    expected: list
    step: float = 0.0
    description: str = ""

    def trial(self, target=RTX):
        for value in self.graph.inputs:
            ends = zip(value.shape, *(self.samples[end][value.name].shape for end in (0, -1)), strict=True)
            self.graph.builder.ranges.update({size: (a, b) for size, a, b in ends if isinstance(size, str)})
        graph, records = rewritten(self.graph, target, pytest.fail)
        types = {value.name: value.dtype for value in graph.inputs}
        samples = [{name: x.astype(types.get(name, x.dtype)) for name, x in sample.items()} for sample in self.samples]
        description = f"{' '.join(record.name for record in records)} | {self.description}"
        return Trial(to_model(graph).SerializeToString(), samples, self.expected, self.step, description, target.name)

    def faults_on_classic_targets(self):
        """Run each target's model in ONNX Runtime. Only a graph with integers beyond 32 bits may be refused."""
        found, seen = [], set()
        arrays = [x for tensors in (*self.samples, *self.expected) for x in tensors.values()]
        wide = [x for x in arrays if x.dtype.kind in "iu" and not np.can_cast(x.dtype, np.int32)]
        for target in map(Target, OPSETS):
            if target.is_weakly_typed and any((x != x.astype(np.int32)).any() for x in wide):
                continue
            try:
                trial = self.trial(target)
            except ConversionError as error:
                found += [] if wide and "32 bits" in str(error) else [str(error)]
                continue
            if trial.onnx not in seen:
                seen.add(trial.onnx)
                found += [f"{target}: {fault}" for fault in trial.faults_in_onnx_runtime()]
        return found


def compared(*args, **kwargs):
    return convert(*args, **kwargs).trial()


def convert(graph, samples, outputs, step=0.0, description=""):
    """Convert a graph for the range of shapes from its first sample to its last."""
    inputs = {name: [list(sample[name].shape) for sample in (samples[0], samples[-1])] for name in samples[0]}
    inputs = {name: ends if ends[0] else "[]" for name, ends in inputs.items()}
    model = read(graph, Options(inputs=inputs, outputs=outputs), Log())
    reference = model.reference()
    expected = [reference.run(sample) for sample in samples]
    exported = model.export()
    result = driver.run(legalise(Graph(exported.builder, exported.outputs)), DEFAULT)
    assert not [record for record in result.records if record.rolled_back]
    return Converted(result.graph, list(samples), expected, step, description)


def explore(drawer, action, specials=(), empties=False, **changes):
    """Call `action` on each drawn graph. Ops that share a function share the profile's examples, down to a quarter."""
    examples = settings().max_examples

    @settings(**{"max_examples": max(examples // drawer.siblings, examples // 4), **changes})
    @given(st.data())
    def each(data):
        case = Case(data.draw, specials, empties)
        with tf.Graph().as_default() as graph, np.errstate(all="ignore"):
            results = tf.nest.flatten(drawer.build(case, drawer.op))
            outputs = [tf.identity(result, f"y{index}").op.name for index, result in enumerate(results)]
        drawn = Drawn(case, case.graph_def(graph), outputs)
        assert drawer.op in {node.op for node in called_nodes(drawn.graph)}, "the case does not hold its op"
        action(drawn)

    each()
