"""`canter.capture`. It knows nothing of reinforcement learning.

A call passes through three folders: `recording` runs the function once and notes its operations, `lowering` fuses
those into kernels, and `running` compiles and runs them. `plan` joins a recording to its machine code, and
`captured` chooses a plan for each call.
"""

from canter.capturing.captured import capture
from canter.capturing.recording.tape import is_traced

__all__ = ["capture", "is_traced"]
