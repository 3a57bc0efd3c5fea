// Makes remote tensors. Those of the fast path queue their own free, with no Python object.
#pragma once

#include <ATen/core/Tensor.h>

#include <unordered_map>

#include "memory.h"
#include "python.h"

namespace remotedev {

inline int64_t handle_in(int64_t address) {
  return static_cast<int64_t>(static_cast<uint64_t>(address) >> 40U << 40U);
}

// `description` holds the device index, dtype code, bytes, rank, sizes and strides.
inline at::TensorBase tensor_from(const int64_t* description, void* address, void* context,
                                  c10::DeleterFnPtr deleter) {
  const c10::Device device(device_type, static_cast<c10::DeviceIndex>(description[0]));
  const auto dtype = c10::scalarTypeToTypeMeta(static_cast<c10::ScalarType>(description[1]));
  const auto rank = static_cast<size_t>(description[3]);
  c10::Storage storage(c10::Storage::use_byte_size_t(), static_cast<size_t>(description[2]),
                       c10::DataPtr(address, context, deleter, device), &device_allocator(),
                       /*resizable=*/true);
  at::TensorBase tensor = at::detail::make_tensor_base<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(dense_key), dtype);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(
      c10::IntArrayRef(description + 4, rank), c10::IntArrayRef(description + 4 + rank, rank));
  return tensor;
}

// Where a plan's commands and its tensors' frees go.
struct Lane {
  Ref queue, items, handle_ref, target;
};

struct Holding {
  Ref handle, items, target;
  int64_t address;
};

inline auto& storages_by_handle() {
  static auto* all = new std::unordered_map<int64_t, c10::weak_intrusive_ptr<c10::StorageImpl>>;
  return *all;
}

inline void release_holding(void* context) {
  if (Py_IsInitialized() != 0) {
    const Gil held;
    const std::unique_ptr<Holding> holding(static_cast<Holding*>(context));
    PyList_Append(holding->items.get(), holding->handle.get());
    PyDict_DelItem(shared.live, holding->handle.get());
    storages_by_handle().erase(holding->address);
  }
}

inline const Holding* holding_of(const c10::DataPtr& pointer) {
  return pointer.cast_context<Holding>(&release_holding);
}

inline at::Tensor new_tensor(const int64_t* description, const Lane& lane, const Ref& handle) {
  const int64_t address = PyLong_AsLongLong(handle.get());
  PyDict_SetItem(shared.live, handle.get(), lane.handle_ref.get());
  auto* holding = new Holding{handle, lane.items, lane.target, address};
  // NOLINTNEXTLINE(performance-no-int-to-ptr): it is never dereferenced.
  auto* pointer = reinterpret_cast<void*>(address);
  at::Tensor tensor(tensor_from(description, pointer, holding, &release_holding));
  storages_by_handle().emplace(address, tensor.storage().getWeakStorageImpl());
  return tensor;
}

}  // namespace remotedev
