// What torch asks of an accelerator as a whole.
#pragma once

#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/MPSHooksInterface.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/detail/XPUHooksInterface.h>

#include "generator.h"
#include "guard.h"
#include "memory.h"
#include "services.h"

namespace remotedev {

template <class Interface>
struct Hooks : Interface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  void init() const override {}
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
};

struct RemoteHooks final : Hooks<at::PrivateUse1HooksInterface> {
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t nbytes) const override {
    ask("remotedev::resize_storage", storage, static_cast<int64_t>(nbytes));
  }
};

// It admits to no cuDNN, so that no composite op picks a library of this machine's.
struct CudaHooks final : Hooks<at::CUDAHooksInterface> {
  bool hasCUDA() const override { return true; }
  int getNumGPUs() const override { return deviceCount(); }
  c10::DeviceIndex current_device() const override { return current_index(); }
  at::Allocator* getCUDADeviceAllocator() const override { return &device_allocator(); }
  void deviceSynchronize(c10::DeviceIndex index) const override {
    Guard().synchronizeDevice(index);
  }
};

// Torch makes these hooks as it is imported, and has no way to replace them.
template <class Ours, class Theirs>
void rebuild_as(const Theirs& existing) {
  static_assert(sizeof(Ours) == sizeof(Theirs));
  new (const_cast<Theirs*>(&existing)) Ours;
}

}  // namespace remotedev
