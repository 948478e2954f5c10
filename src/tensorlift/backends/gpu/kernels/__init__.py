"""The kernels of a loaded model."""

from tensorlift.backends.gpu.kernels.attention import AttentionKernel, MergeKernel
from tensorlift.backends.gpu.kernels.conv import ConvKernel
from tensorlift.backends.gpu.kernels.delta import DeltaKernel
from tensorlift.backends.gpu.kernels.matmul import LookupKernel, MatmulKernel
from tensorlift.backends.gpu.kernels.pages import StoreKernel
from tensorlift.backends.gpu.kernels.pointwise import MapKernel, SelectKernel
from tensorlift.backends.gpu.kernels.preview import CoresetKernel, PreviewKernel
from tensorlift.backends.gpu.kernels.ring import RememberKernel
from tensorlift.backends.gpu.kernels.routing import GatherKernel, SortKernel, TopKKernel
from tensorlift.backends.gpu.kernels.rows import RowKernel
from tensorlift.backends.gpu.kernels.scan import ScanKernel

AnyKernel = (
    AttentionKernel | ConvKernel | CoresetKernel | DeltaKernel | GatherKernel | LookupKernel | MapKernel
    | MatmulKernel | MergeKernel | PreviewKernel | RememberKernel | RowKernel | ScanKernel | SelectKernel | SortKernel
    | StoreKernel | TopKKernel
)  # fmt: skip
