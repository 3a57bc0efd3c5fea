// The one translation unit, since each would spend seconds on torch's headers.
// It holds no policy: whatever involves a worker is asked of Python. `compiled.py` loads it.

#include <ATen/core/Tensor.h>

#include "generator.h"
#include "guard.h"
#include "hooks.h"
#include "memory.h"
#include "profiler.h"
#include "services.h"

// From libtorch_python. Their headers would need Python's, which many systems lack.
PyObject* THPVariable_Wrap(const at::TensorBase& tensor);
PyObject* THPGenerator_Wrap(const at::Generator& generator);

namespace remotedev {

void install_parts(void (*register_profiler)(torch::profiler::impl::ProfilerStubs*)) {
  static auto* guard = new Guard;
  static auto* profiler = new Profiler;
  constexpr uint8_t above_torchs_own = 100;
  c10::impl::DeviceGuardImplRegistrar(device_type, guard);
  register_profiler(profiler);
  c10::SetAllocator(device_type, &device_allocator(), above_torchs_own);
  at::setHostAllocator(device_type, &pinned_allocator(), above_torchs_own);
}

}  // namespace remotedev

extern "C" {

// Nothing registered here is ever freed: torch uses it during interpreter exit.
void install() {
  using namespace remotedev;
  static auto* hooks = new RemoteHooks;
  install_parts(torch::profiler::impl::registerPrivateUse1Methods);
  at::RegisterPrivateUse1HooksInterface(hooks);
}

void install_as_cuda() {
  using namespace remotedev;
  device_type = c10::DeviceType::CUDA;
  dense_key = c10::DispatchKey::CUDA;
  install_parts(torch::profiler::impl::registerCUDAMethods);
  rebuild_as<CudaHooks>(at::detail::getCUDAHooks());
  // Torch allows one accelerator, and a laptop's build may have either of these.
  rebuild_as<at::MPSHooksInterface>(at::detail::getMPSHooks());
  rebuild_as<at::XPUHooksInterface>(at::detail::getXPUHooks());
}

void set_devices(int count, int default_index) {
  remotedev::device_count = count;
  remotedev::default_index = static_cast<c10::DeviceIndex>(default_index);
}

int current_device() { return remotedev::current_index(); }

void choose_device(int index) { remotedev::choose(static_cast<c10::DeviceIndex>(index)); }

void visit_device(int index) { remotedev::visit(static_cast<c10::DeviceIndex>(index)); }

int dtype_code(const c10::TensorImpl* tensor) {
  const auto type = tensor->dtype().toScalarType();
  return c10::isQIntType(type) ? -1 : static_cast<int>(type);
}

// `description` holds the device index, dtype code, bytes, rank, sizes and strides.
PyObject* make_tensor(const int64_t* description, void* address) {
  const c10::Device device(remotedev::device_type, static_cast<c10::DeviceIndex>(description[0]));
  const auto dtype = c10::scalarTypeToTypeMeta(static_cast<c10::ScalarType>(description[1]));
  const auto rank = static_cast<size_t>(description[3]);
  c10::Storage storage(c10::Storage::use_byte_size_t(), static_cast<size_t>(description[2]),
                       c10::DataPtr(address, device), &remotedev::device_allocator(),
                       /*resizable=*/true);
  const at::TensorBase tensor = at::detail::make_tensor_base<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(remotedev::dense_key), dtype);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(
      c10::IntArrayRef(description + 4, rank), c10::IntArrayRef(description + 4 + rank, rank));
  return THPVariable_Wrap(tensor);
}

void set_nbytes(c10::StorageImpl* storage, size_t nbytes) { storage->set_nbytes(nbytes); }

PyObject* wrap_default_generator(int index) {
  return THPGenerator_Wrap(remotedev::default_generator(static_cast<c10::DeviceIndex>(index)));
}

int64_t generator_handle(const c10::GeneratorImpl* generator) {
  return static_cast<const remotedev::Generator*>(generator)->handle();
}

}  // extern "C"
