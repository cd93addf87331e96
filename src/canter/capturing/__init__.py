"""`canter.capture`. It knows nothing of reinforcement learning.

A call passes through three folders: `recording` runs the function once and notes its operations, `lowering` fuses
those into kernels, and `running` compiles and runs them. `captured` decides for each call whether to replay,
to record, or to call plain torch.
"""

from canter.capturing.captured import capture
from canter.capturing.recording.tape import is_traced

__all__ = ["capture", "is_traced"]
