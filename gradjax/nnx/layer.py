"""The normalizing layer as an NNX module."""

from flax import nnx
from jax import Array

from gradjax.core.registry import declare_alias
from gradjax.core.sharding.layout import Layout
from gradjax.core.sharding.types import AxisName
from gradjax.core.trees import Tree
from gradjax.training import normalizer
from gradjax.transforms.ema_norm import check_options


class NormalizerStat(nnx.Variable):
    """The type of the average in a `GradientNormalization`, for NNX filters."""


class GradientNormalization(nnx.Module):
    """`gradjax.normalize_gradient` as a module, with its options.

    `gradjax.nnx.value_and_grad` advances its `square_avg`, which is saved with the model.
    """

    def __init__(
        self,
        decay: float = 0.9,
        eps: float = 1e-8,
        target_scale: float = 1.0,
        *,
        axis_name: AxisName = None,
        sharded_over: Tree = None,
    ) -> None:
        check_options(decay, eps, target_scale)
        self.decay = decay
        self.eps = eps
        self.target_scale = target_scale
        self.axis_name = axis_name
        self.sharded_over = Layout.of(sharded_over)
        self.square_avg = NormalizerStat(normalizer.init_normalizer().square_avg)

    def __call__(self, x: Array) -> Array:
        """Returns `x`."""
        return normalizer.normalize_gradient(
            x,
            normalizer.as_normalizer(self.square_avg.get_value()),
            decay=self.decay,
            eps=self.eps,
            target_scale=self.target_scale,
            axis_name=self.axis_name,
            sharded_over=self.sharded_over,
        )


declare_alias(GradientNormalization, normalizer.NORMALIZER)
