"""Turns a kernel's text into machine code for a CPU, and keeps that in the user's cache folder."""

import contextlib
import functools
import hashlib
import threading
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm

from canter.core.cache import cache_folder

_FORMAT = 1  # Of a cache file: the SHA-256 of its name and its code, and then the code.
_lock = threading.RLock()


class Cpu(NamedTuple):
    triple: str
    name: str
    features: str


@functools.cache
def host() -> Cpu:
    return Cpu(llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())


@functools.cache
def _machine(cpu: Cpu) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(cpu.triple)
    return target.create_target_machine(cpu.name, cpu.features, opt=2, reloc="static", jit=True)


def compiled(text: str, cpu: Cpu, *, inlines: bool = False, assembly: bool = False) -> Any:
    """Kernels are written as vectors already, so all that they need of the optimiser is registers for variables."""
    machine, module = _machine(cpu), llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = cpu.triple, str(machine.target_data)
    module.verify()
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))
    passes = builder.getModulePassManager() if inlines else llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, builder)
    return machine.emit_assembly(module) if assembly else machine.emit_object(module)


class _Loader:
    """Code is never unloaded, since a helper thread may be inside it until the process ends."""

    def __init__(self, cpu: Cpu) -> None:
        self.cpu = cpu
        self.stamp = f"{_FORMAT} {cpu} {llvmlite.__version__} {llvm.llvm_version_info}\n"
        self.names: set[str] = set()
        _machine(cpu)
        machine = llvm.Target.from_triple(cpu.triple).create_target_machine(jit=True)
        self.engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        self.engine._dispose = lambda: None

    def load(self, text: str, inlines: bool) -> str:
        name = "k" + hashlib.sha256((self.stamp + text).encode()).hexdigest()[:40]
        if name not in self.names:
            file = cache_folder() / "kernels" / name
            code = read_sealed(file)
            if code is None:
                code = compiled(text.replace("@KERNEL", f"@{name}"), self.cpu, inlines=inlines)
                write_sealed(file, code)
            self.engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self.names.add(name)
        return name


_loader = functools.cache(_Loader)


def addresses(texts: list[str], cpu: Cpu, functions: tuple[str, ...] = ()) -> list[int]:
    """Where the kernel of each text starts, or else where each of `functions` does."""
    with _lock:
        loader = _loader(cpu)
        names = [loader.load(text, inlines=bool(functions)) for text in texts]
        loader.engine.finalize_object()
        return [loader.engine.get_function_address(name) for name in functions or names]


def _seal(file: Path, code: bytes) -> bytes:
    return hashlib.sha256(file.name.encode() + code).digest()


def read_sealed(file: Path) -> bytes | None:
    try:
        data = file.read_bytes()
    except OSError:
        return None
    return data[32:] if data[:32] == _seal(file, data[32:]) else None


def write_sealed(file: Path, code: bytes) -> None:
    """A half-written file fails its checksum, so writers need not take turns."""
    with contextlib.suppress(OSError):
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        file.write_bytes(_seal(file, code) + code)
