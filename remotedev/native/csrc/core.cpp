// The one translation unit, since each would spend seconds on torch's headers.
// It holds no policy: whatever involves a worker is asked of Python. `compiled.py` loads it.

#include <ATen/Context.h>
#include <ATen/ThreadLocalState.h>
#include <ATen/core/Tensor.h>

#include <thread>
#ifdef REMOTEDEV_DISTRIBUTED
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>
#endif

#include "checksum.h"
#include "generator.h"
#include "guard.h"
#include "hooks.h"
#include "kernels.h"
#include "memory.h"
#include "profiler.h"
#include "redirects.h"
#include "services.h"

// From libtorch_python.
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

using remotedev::guarded;

extern "C" {

// Nothing registered here is ever freed: torch uses it during interpreter exit.
void install() {
  return guarded([&] {
    using namespace remotedev;
    static auto* hooks = new RemoteHooks;
    install_parts(torch::profiler::impl::registerPrivateUse1Methods);
    at::RegisterPrivateUse1HooksInterface(hooks);
  });
}

void install_as_cuda() {
  return guarded([&] {
    using namespace remotedev;
    device_type = c10::DeviceType::CUDA;
    dense_key = c10::DispatchKey::CUDA;
    install_parts(torch::profiler::impl::registerCUDAMethods);
#ifdef REMOTEDEV_DISTRIBUTED
    // DDP would time its steps with this machine's CUDA events.
    c10d::TimerRegistry()->Register(
        device_type,
        [](c10::Device) { return c10d::TimerRegistry()->Create(c10::kCPU, c10::kCPU); },
        c10::REGISTRY_PREFERRED);
#endif
    rebuild_as<CudaHooks>(at::detail::getCUDAHooks());
    // Torch allows one accelerator, and a laptop's build may have either of these.
    rebuild_as<at::MPSHooksInterface>(at::detail::getMPSHooks());
    rebuild_as<at::XPUHooksInterface>(at::detail::getXPUHooks());
  });
}

void set_devices(int count, int default_index) {
  return guarded([&] {
    ++remotedev::generation;
    remotedev::device_count = count;
    remotedev::default_index = static_cast<c10::DeviceIndex>(default_index);
  });
}

int current_device() { return remotedev::current_index(); }

void choose_device(int index) {
  return guarded([&] { remotedev::choose(static_cast<c10::DeviceIndex>(index)); });
}

void visit_device(int index) {
  return guarded([&] { remotedev::visit(static_cast<c10::DeviceIndex>(index)); });
}

int dtype_code(const c10::TensorImpl* tensor) {
  return guarded([&] {
    const auto type = tensor->dtype().toScalarType();
    return c10::isQIntType(type) ? -1 : static_cast<int>(type);
  });
}

PyObject* make_tensor(const int64_t* description, void* address) {
  return guarded([&] {
    return THPVariable_Wrap(remotedev::tensor_from(description, address, nullptr, nullptr));
  });
}

// A list that holds a tensor over the fast path's storage of this handle, if that is alive.
PyObject* tensors_at(int64_t handle) {
  return guarded([&] {
    using namespace remotedev;
    PyObject* found = PyList_New(0);
    const auto entry = storages_by_handle().find(handle);
    if (auto storage = entry == storages_by_handle().end() ? nullptr : entry->second.lock()) {
      const auto tensor = at::detail::make_tensor_base<c10::TensorImpl>(
          c10::Storage(std::move(storage)), c10::DispatchKeySet(dense_key),
          caffe2::TypeMeta::Make<uint8_t>());
      PyList_Append(found, Ref(THPVariable_Wrap(tensor)).get());
    }
    return found;
  });
}

void set_nbytes(c10::StorageImpl* storage, size_t nbytes) {
  return guarded([&] { storage->set_nbytes(nbytes); });
}

int pin(const void* data, size_t nbytes) {
  return guarded([&] {
    at::globalContext().lazyInitDevice(remotedev::device_type);  // Until then, nothing is pinned.
    return remotedev::pinned_allocator().add(data, nbytes) ? 1 : 0;
  });
}

int unpin(const void* data) {
  return guarded([&] { return remotedev::pinned_allocator().remove(data) ? 1 : 0; });
}

PyObject* wrap_default_generator(int index) {
  return guarded([&] {
    return THPGenerator_Wrap(remotedev::default_generator(static_cast<c10::DeviceIndex>(index)));
  });
}

int64_t generator_handle(const c10::GeneratorImpl* generator) {
  return guarded([&] { return static_cast<const remotedev::Generator*>(generator)->handle(); });
}

void share(PyObject* objects) {
  return guarded([&] {
    Py_IncRef(objects);
    const auto item = [objects](int index) { return PyTuple_GetItem(objects, index); };
    remotedev::shared = {
        item(0), item(1), item(2), item(3), item(4), item(5), PyLong_AsUnsignedLong(item(6))};
  });
}

void register_plan_fast_path(const char* name, bool exact) {
  return guarded([&] {
    using namespace remotedev;
    auto kernel = std::make_unique<PlannedKernel>(exact);
    register_kernel(name, dense_key, torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
  });
}

void register_autocast_fast_path(const char* name) {
  return guarded([&] {
    using namespace remotedev;
    register_kernel(name, c10::DispatchKey::AutocastPrivateUse1,
                    torch::CppFunction::makeFromBoxedFunctor(std::make_unique<AutocastKernel>()));
  });
}

void register_redirect_fast_path(const char* name, const char* full_name, const char* overload,
                                 bool for_autograd) {
  return guarded([&] {
    using namespace remotedev;
    const auto key = for_autograd
                         ? c10::getAutogradKeyFromBackend(c10::toBackendComponent(dense_key))
                         : dense_key;
    const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(full_name, overload);
    auto kernel = std::make_unique<ChoosingKernel>(op.getComputedKernelForDispatchKey(key),
                                                   for_autograd ? kPythonAutograd : kPythonDense);
    register_kernel(name, key, torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
  });
}

void borrow_from_cpu(const char* name) {
  return guarded([&] {
    using namespace remotedev;
    register_kernel(name, dense_key, torch::CppFunction::makeFromBoxedFunction<&as_on_cpu>());
  });
}

bool is_missing_plan(const char* name) {
  return guarded([&] { return remotedev::Miss<remotedev::Plan>::of(name) != nullptr; });
}

// The plan is refused unless both sides have made the same command of the call.
void cache_plan(const char* name, PyObject* command, PyObject* objects, uint64_t flags,
                const int64_t* steps, size_t count) {
  return guarded([&] {
    using namespace remotedev;
    constexpr int equal = 2;
    const auto item = [objects](int index) { return Ref::share(PyTuple_GetItem(objects, index)); };
    const auto* miss = Miss<Plan>::of(name);
    if (miss != nullptr &&
        PyObject_RichCompareBool(miss->call->command(item(1)).get(), command, equal) == 1) {
      Plan plan{item(0), item(1),
                item(2), {item(3), item(4), item(5), item(6)},
                flags,   {steps, steps + count}};
      miss->memo.add(miss->call->key, std::make_shared<Plan>(std::move(plan)));
    }
  });
}

bool cache_casts(const char* name, const c10::ScalarType* dtypes, size_t count) {
  return guarded([&] {
    using namespace remotedev;
    const auto* miss = Miss<Casts>::of(name);
    if (miss != nullptr) {
      miss->memo.add(miss->call->key, std::make_shared<Casts>(dtypes, dtypes + count));
    }
    return miss != nullptr;
  });
}

bool is_missing_redirect(const char* name) {
  return guarded([&] { return remotedev::Miss<remotedev::Redirect>::of(name) != nullptr; });
}

void cache_redirect(const char* name, PyObject* steps) {
  return guarded([&] {
    using namespace remotedev;
    if (const auto* miss = Miss<Redirect>::of(name)) {
      miss->memo.add(miss->call->key, std::make_shared<Redirect>(steps));
    }
  });
}

void forget_settings() {
  return guarded([&] { remotedev::settings.forget(); });
}

bool notice_settings() {
  return guarded([&] { return remotedev::settings.notice(); });
}

void start_predicting() { remotedev::is_predicting = true; }

// Calls `job` with all of torch's state of this thread as a new thread has it, without gradients.
PyObject* call_with_blank_state(PyObject* job) {
  return guarded([&] {
    static const auto* blank = [] {
      at::ThreadLocalState* made = nullptr;
      std::thread([&made] { made = new at::ThreadLocalState; }).join();
      made->set_grad_mode(false);
      return made;
    }();
    const at::ThreadLocalStateGuard guard(*blank);
    const bool was_predicting = std::exchange(remotedev::is_predicting, true);
    PyObject* result = PyObject_CallFunctionObjArgs(job, nullptr);
    remotedev::is_predicting = was_predicting;
    return result;
  });
}

}  // extern "C"
