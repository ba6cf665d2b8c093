"""Make images in which an SSD finds something. A trained one finds nothing in noise, which proves nothing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from migrate.frontends.ssd.structure import Trial
from migrate.frontends.tensorflow.graph import Ref
from migrate.frontends.tensorflow.library import tf
from migrate.frontends.tensorflow.reference.reference import TfReference
from migrate.frontends.tensorflow.tf_model import TfModel
from migrate.validation.arrays import Tensors

IMAGES, MOST_STEPS, STEP = 3, 40, 0.02
ANCHORS, ENOUGH = 12, 0.8
"""The best scores of so many anchors are raised until half of them pass this."""


@dataclass(frozen=True)
class Ascent:
    """Gradient ascent from noise, on the scores [images, anchors, classes]."""

    trial: Trial
    image: Ref
    scores: Ref
    span: tuple[float, float]
    unscaled: Ref | None = None
    """The graph's own input, if it is not `image`. Its size may still be read."""

    def images(self, shape: Sequence[int]) -> list[np.ndarray]:
        """Return batches of this shape, or none if some layer has no gradient."""
        session, rng, (low, high) = self.trial.session, np.random.default_rng(0), self.span
        with session.graph.as_default():
            image, scores = (session.graph.get_tensor_by_name(str(ref)) for ref in (self.image, self.scores))
            best = tf.math.top_k(tf.reduce_max(scores, 2), tf.minimum(ANCHORS, tf.shape(scores)[1])).values
            try:
                (slope,) = tf.gradients(tf.math.log(best + 1e-30), image)
            except (LookupError, ValueError):
                return []
        found, fed = [], {} if self.unscaled is None else {str(self.unscaled): np.zeros(shape)}
        for _ in range(IMAGES if slope is not None else 0):
            x = rng.uniform(low, high, shape).astype(np.float32)
            for _step in range(MOST_STEPS):
                try:
                    reached, direction = session.run([best, slope], {**fed, image: x})
                except tf.errors.OpError:
                    return []
                if np.median(reached) > ENOUGH:
                    break
                x = (x + STEP * (high - low) * np.sign(np.nan_to_num(direction))).clip(low, high)
            found.append(x)
        return found


class ResponsiveReference(TfReference):
    def __init__(self, model: TfModel, ascent: Ascent) -> None:
        super().__init__(model)
        self._ascent, self._input = ascent, model.inputs[0]

    def strong_inputs(self) -> list[Tensors]:
        return [{self._input.name: x} for x in self._ascent.images(self._input.range.opt)]


@dataclass
class SsdModel(TfModel):
    ascent: Ascent | None = None

    def reference(self) -> TfReference:
        return TfReference(self) if self.ascent is None else ResponsiveReference(self, self.ascent)
