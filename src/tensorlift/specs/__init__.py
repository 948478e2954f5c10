"""What a model computes, as typed and serialisable values."""

from tensorlift.specs.base import Epsilon, Shape, Size, Spec, Symbol, Tokens, product, shape_at, size_at, token_axes
from tensorlift.specs.experts import ExpertLinearSpec, GatherSpec, MoeReceivedSelection, TopKSpec
from tensorlift.specs.generic import (
    ConcatSpec,
    ExpandSpec,
    FoldSpec,
    LayoutSpec,
    MapSpec,
    PermuteSpec,
    ReshapeSpec,
    SliceSpec,
    TakeSpec,
    UnloweredSpec,
)
from tensorlift.specs.mixers import AttentionSpec, CausalConvSpec, GatedDeltaSpec, Mask, PoolSpec
from tensorlift.specs.preview import CoresetSpec, GdnPreviewSpec, GdnPreviewWeights, Preview
from tensorlift.specs.program import Program, Refusal, RefusedError, Tensor
from tensorlift.specs.rows import *  # noqa: F403
from tensorlift.specs.scan import ScanBody, ScanSpec
