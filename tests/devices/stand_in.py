"""Registers the device "standin" for the whole process, which must not have run a backward pass yet."""

import contextlib
import ctypes
import hashlib
import subprocess
import types
from pathlib import Path

import platformdirs
import torch
from torch.utils import backend_registration

DEVICE = "standin"


def library():
    source, home = Path(__file__).with_suffix(".cpp"), Path(torch.__file__).parent
    digest = hashlib.sha256(source.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    built = platformdirs.user_cache_path("canter", ensure_exists=True) / f"stand-in-{digest}.so"
    if not built.exists():
        flags = ["-std=c++20", "-shared", "-fPIC", f"-I{home}/include", f"-L{home}/lib"]
        flags += ["-lc10", "-ltorch_cpu"]
        subprocess.run(["c++", source, "-o", partial := built.with_suffix(".partial"), *flags], check=True)
        partial.replace(built)
    return built


class Module(backend_registration._DummyBackendModule):
    """Its draws come from the CPU's generator. The state here only shows who seeds it, and who puts it back."""

    seed = torch.tensor(0)

    def manual_seed_all(self, seed):
        self.seed = torch.tensor(seed)

    def get_rng_state(self, device=None):
        return self.seed

    def set_rng_state(self, state, device=None):
        self.seed = state


backend_registration._setup_privateuseone_for_python_backend(DEVICE, module := Module())
_library = ctypes.CDLL(str(library()))
_counts = (ctypes.c_int64 * 3).in_dll(_library, "counts")

# torch has no kernel of its own for these on a device that it does not know.
_kernels = torch.library.Library("aten", "IMPL")


def _through_the_host(operation):
    def kernel(*arguments):
        with uncounted():
            results = operation(*torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, arguments))
            return torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(DEVICE), results)

    return kernel


for _name in "convolution", "convolution_backward":
    _kernels.impl(_name, _through_the_host(getattr(torch.ops.aten, _name).default), "PrivateUse1")


def _gru_cell(inputs, hiddens, state, input_bias=None, hidden_bias=None):
    inputs, hiddens = (inputs + input_bias).chunk(3, 1), (hiddens + hidden_bias).chunk(3, 1)
    reset, keep = (inputs[0] + hiddens[0]).sigmoid(), (inputs[1] + hiddens[1]).sigmoid()
    return torch.lerp((inputs[2] + reset * hiddens[2]).tanh(), state, keep), state.new_empty(0)


_kernels.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradPrivateUse1")


def counts():
    return types.SimpleNamespace(**dict(zip(("uploads", "downloads", "reads"), _counts, strict=True)))


@contextlib.contextmanager
def counting():
    """Gives what the block has cost, once it has ended."""
    before, cost = vars(counts()), {}
    yield cost
    cost |= {name: count - before[name] for name, count in vars(counts()).items()}


@contextlib.contextmanager
def uncounted():
    before = list(_counts)
    yield
    _counts[:] = before


@contextlib.contextmanager
def without_float64():
    flag = ctypes.c_bool.in_dll(_library, "has_float64")
    flag.value = False
    try:
        yield
    finally:
        flag.value = True
