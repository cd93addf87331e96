"""Tensors that lie against memory which may not be touched, so that one stray access ends the process."""

import ctypes
import mmap
import sys

import torch


def at_a_pages_edge(tensor, at_end=True):
    if sys.platform == "win32":
        return tensor.clone()
    page, size = mmap.PAGESIZE, tensor.nbytes
    inner = -(-size // page) * page
    memory = torch.frombuffer(mmap.mmap(-1, inner + 2 * page), dtype=torch.uint8)
    for edge in 0, page + inner:
        assert (
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + edge), ctypes.c_size_t(page), 0)
            == 0
        )
    start = page + inner - size if at_end else page
    return memory[start : start + size].view(tensor.dtype).view(tensor.shape).copy_(tensor)
