// The allocators: one for storages on a worker, and one for "pinned" memory here.
#pragma once

#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <cstring>
#include <map>
#include <mutex>

#include "guard.h"
#include "services.h"

namespace remotedev {

struct DeviceAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t nbytes) override {
    const auto made =
        ask("remotedev::allocate", int64_t{current_index()}, static_cast<int64_t>(nbytes));
    // The worker frees the memory when this storage dies.
    auto* owner = new c10::Storage(made.toTensor().storage());
    const auto release = [](void* held) { delete static_cast<c10::Storage*>(held); };
    return {owner->mutable_data(), owner, release, owner->device()};
  }
  void copy_data(void*, const void*, size_t) const override {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "remote storages cannot be copied on write. Use clone().");
  }
};

inline DeviceAllocator& device_allocator() {
  static auto* allocator = new DeviceAllocator;
  return *allocator;
}

class PinnedAllocator;
PinnedAllocator& pinned_allocator();

// Ordinary memory that says it is pinned. The worker pins what it needs to, beside its GPU.
class PinnedAllocator final : public at::HostAllocator {
 public:
  c10::DataPtr allocate(size_t nbytes) override {
    void* data = c10::alloc_cpu(nbytes);
    if (data != nullptr) {
      remove(data);  // A program may free memory without unpinning it.
      add(data, nbytes);
    }
    return {data, data, [](void* block) { pinned_allocator().release(block); }, c10::kCPU};
  }
  bool add(const void* data, size_t nbytes) {
    const std::scoped_lock held(lock_);
    return blocks_.emplace(static_cast<const char*>(data), nbytes).second;
  }
  bool remove(const void* data) {
    const std::scoped_lock held(lock_);
    return blocks_.erase(static_cast<const char*>(data)) != 0;
  }
  bool holds(const void* data) {
    const std::scoped_lock held(lock_);
    const auto* place = static_cast<const char*>(data);
    auto block = blocks_.upper_bound(place);
    if (block == blocks_.begin()) {
      return false;
    }
    --block;
    return place < block->first + block->second;
  }
  void copy_data(void* to, const void* from, size_t nbytes) const override {
    std::memcpy(to, from, nbytes);
  }

  // Nothing is cached, and an upload has read its source by the time it returns.
  bool record_event(void*, void*, c10::Stream) override { return true; }
  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}

 private:
  void release(void* data) {
    remove(data);
    c10::free_cpu(data);
  }

  std::mutex lock_;
  std::map<const char*, size_t> blocks_;
};

inline PinnedAllocator& pinned_allocator() {
  static auto* allocator = new PinnedAllocator;
  return *allocator;
}

}  // namespace remotedev
