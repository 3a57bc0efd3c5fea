// The one translation unit, since each would spend seconds on torch's headers.
// It holds no policy: whatever involves a worker is asked of Python. `compiled.py` loads it.

#include <ATen/core/Tensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>

#include "generator.h"
#include "guard.h"
#include "memory.h"
#include "profiler.h"
#include "services.h"

// From libtorch_python. Its header would need Python's, which many systems lack.
PyObject* THPVariable_Wrap(const at::TensorBase& tensor);

namespace remotedev {

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return Guard().deviceCount(); }
  c10::DeviceIndex getCurrentDevice() const override { return current_index(); }
  bool isPinnedPtr(const void* data) const override { return pinned_allocator().holds(data); }
  at::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator(); }

  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return at::Generator(Generator::fresh(index));
  }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return default_generator(index);
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t nbytes) const override {
    ask("remotedev::resize_storage", storage, static_cast<int64_t>(nbytes));
  }
};

}  // namespace remotedev

extern "C" {

// Nothing registered here is ever freed: torch uses it during interpreter exit.
void install() {
  using namespace remotedev;
  static auto* guard = new Guard;
  static auto* hooks = new Hooks;
  c10::impl::DeviceGuardImplRegistrar(kType, guard);
  static auto* profiler = new Profiler;
  torch::profiler::impl::registerPrivateUse1Methods(profiler);
  c10::SetAllocator(kType, &device_allocator());
  at::setHostAllocator(kType, &pinned_allocator());
  at::RegisterPrivateUse1HooksInterface(hooks);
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
  const c10::Device device(remotedev::kType, static_cast<c10::DeviceIndex>(description[0]));
  const auto dtype = c10::scalarTypeToTypeMeta(static_cast<c10::ScalarType>(description[1]));
  const auto rank = static_cast<size_t>(description[3]);
  c10::Storage storage(c10::Storage::use_byte_size_t(), static_cast<size_t>(description[2]),
                       c10::DataPtr(address, device), &remotedev::device_allocator(),
                       /*resizable=*/true);
  const at::TensorBase tensor = at::detail::make_tensor_base<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(remotedev::kKey), dtype);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(
      c10::IntArrayRef(description + 4, rank), c10::IntArrayRef(description + 4 + rank, rank));
  return THPVariable_Wrap(tensor);
}

void set_nbytes(c10::StorageImpl* storage, size_t nbytes) { storage->set_nbytes(nbytes); }

int64_t generator_handle(const c10::GeneratorImpl* generator) {
  return static_cast<const remotedev::Generator*>(generator)->handle();
}

}  // extern "C"
