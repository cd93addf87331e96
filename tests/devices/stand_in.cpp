// A device whose tensors lie in host memory. It counts what a GPU would pay for, and refuses what a GPU would refuse.
#include <ATen/EmptyTensor.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

using at::Tensor;
using std::optional;

extern "C" {
int64_t counts[3];  // Uploads, downloads and blocking reads.
bool has_float64 = true;
}

namespace {
enum { UPLOADS, DOWNLOADS, READS };
const c10::Device DEVICE(c10::DeviceType::PrivateUse1, 0);
const c10::DispatchKeySet KEYS(c10::DispatchKey::PrivateUse1);
thread_local int depth = 0;  // Inside an operation, copies are only how this device computes.

struct Allocator : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    void* data = c10::alloc_cpu(size + 1);
    return {data, data, &c10::free_cpu, DEVICE};
  }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
} allocator;
REGISTER_ALLOCATOR(c10::DeviceType::PrivateUse1, &allocator);

Tensor on_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  c10::Storage same({}, tensor.storage().nbytes(), c10::DataPtr(tensor.storage().mutable_data(), c10::kCPU));
  auto alias = at::detail::make_tensor<c10::TensorImpl>(std::move(same), c10::DispatchKey::CPU, tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return alias;
}

c10::ScalarType allowed(optional<c10::ScalarType> dtype) {
  TORCH_CHECK_TYPE(has_float64 || dtype != at::kDouble, "This device has no float64.");
  return c10::dtype_or_default(dtype);
}

Tensor empty(at::IntArrayRef size, optional<c10::ScalarType> dtype, optional<c10::Layout>, optional<c10::Device>,
             optional<bool>, optional<c10::MemoryFormat> format) {
  return at::detail::empty_generic(size, &allocator, KEYS, allowed(dtype), format);
}

Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, optional<c10::ScalarType> dtype,
                     optional<c10::Layout>, optional<c10::Device>, optional<bool>) {
  return at::detail::empty_strided_generic(size, stride, &allocator, KEYS, allowed(dtype));
}

Tensor copy_from(const Tensor& from, const Tensor& to, bool) {
  if (!depth && from.is_cpu() != to.is_cpu()) counts[from.is_cpu() ? UPLOADS : DOWNLOADS]++;
  on_host(to).copy_(on_host(from));
  return to;
}

const Tensor& resize(const Tensor& tensor, at::IntArrayRef size, optional<c10::MemoryFormat>) {
  if (tensor.sizes() != size) {
    auto fresh = empty(size, tensor.scalar_type(), {}, {}, {}, {});
    tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(fresh.storage());
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(size, fresh.strides(), 0);
  }
  return tensor;
}

Tensor copy_and_resize(const Tensor& from, const Tensor& to) { return copy_from(from, resize(to, from.sizes(), {}), false); }

Tensor& set_view(Tensor& tensor, c10::Storage storage, int64_t offset, at::IntArrayRef size, at::IntArrayRef stride) {
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(size, stride, offset);
  return tensor;
}

Tensor& set_storage(Tensor& tensor, c10::Storage storage) {
  return set_view(tensor, storage, 0, {int64_t(storage.nbytes() / tensor.itemsize())}, {1});
}

// Their results have a size or a value that the host must wait for.
const std::set<std::string> READING = {"aten::_local_scalar_dense", "aten::nonzero", "aten::masked_select", "aten::equal",
                                       "aten::_unique2", "aten::bincount", "aten::repeat_interleave"};

void fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::string& name = op.schema().name();
  counts[READS] += !depth && READING.count(name);
  for (const auto& argument : torch::jit::last(*stack, op.schema().arguments().size())) {
    for (const auto& each : argument.isList() ? argument.toListRef() : c10::ArrayRef<c10::IValue>(argument)) {
      if (depth || !each.isTensor() || !each.toTensor().defined()) continue;
      const Tensor& tensor = each.toTensor();
      bool is_index = argument.isList() && name.find("index") != std::string::npos;
      counts[UPLOADS] += is_index && tensor.is_cpu();
      counts[READS] += is_index && !tensor.is_cpu() && tensor.scalar_type() == at::kBool;
      TORCH_CHECK(is_index || !tensor.is_cpu() || !tensor.dim(), name, " expected all tensors to be on the same device.");
    }
  }
  struct Inside {
    Inside() { depth++; }
    ~Inside() { depth--; }
  } inside;
  at::native::cpu_fallback(op, stack);
}
}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", copy_and_resize);
  library.impl("resize_", resize);
  library.impl("set_.source_Storage", set_storage);
  library.impl("set_.source_Storage_storage_offset", set_view);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  // As on a GPU, a module's parameters stay the same objects when it moves.
  library.impl("_has_compatible_shallow_copy_type", [](const Tensor&, const Tensor&) { return true; });
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>()); }
