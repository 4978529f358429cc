"""`Batch` is importable from here, too."""

from plugrl_async.vector.env import Batch as Batch
from plugrl_async.vector.env import SkippingVectorEnv as SkippingVectorEnv
