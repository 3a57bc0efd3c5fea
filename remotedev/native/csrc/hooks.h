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

constexpr const char* kRemedy = "Call the code that needs it inside dev.run().";

template <class Interface>
struct Hooks : Interface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  void init() const override {}
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return Guard().deviceCount(); }
  c10::DeviceIndex getCurrentDevice() const override { return current_index(); }
  void setCurrentDevice(c10::DeviceIndex index) const override {
    Guard().setDevice({device_type, index});
  }
  c10::DeviceIndex exchangeDevice(c10::DeviceIndex index) const override {
    return Guard().exchangeDevice({device_type, index}).index();
  }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex index) const override {
    return exchangeDevice(index);
  }
  c10::Device getDeviceFromPtr(void*) const override {
    TORCH_CHECK(false, "no pointer on this machine leads to a remote GPU. ", kRemedy);
  }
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
  std::string showConfig() const override { return "  - CUDA: on the workers of remotedev\n"; }
  const at::cuda::NVRTC& nvrtc() const override {
    TORCH_CHECK(false, "kernels for a remote GPU cannot be compiled on this machine. ", kRemedy);
  }

  int64_t cuFFTGetPlanCacheMaxSize(c10::DeviceIndex index) const override {
    return ask_plan_cache(index, "get_plan_cache_max_size");
  }
  void cuFFTSetPlanCacheMaxSize(c10::DeviceIndex index, int64_t size) const override {
    ask_plan_cache(index, "set_plan_cache_max_size", {size});
  }
  int64_t cuFFTGetPlanCacheSize(c10::DeviceIndex index) const override {
    return ask_plan_cache(index, "get_plan_cache_size");
  }
  void cuFFTClearPlanCache(c10::DeviceIndex index) const override {
    ask_plan_cache(index, "clear_plan_cache");
  }

  // This process has none of these libraries.
  long versionCUDART() const override { return 0; }
  long versionCuDNN() const override { return 0; }
  long versionRuntimeCuDNN() const override { return 0; }
  long versionCuDNNFrontend() const override { return 0; }
  long versionMIOpen() const override { return 0; }
  double batchnormMinEpsilonCuDNN() const override { return 0; }

 private:
  static int64_t ask_plan_cache(c10::DeviceIndex index, const char* action,
                                const std::vector<int64_t>& arguments = {}) {
    return ask("remotedev::ask_plan_cache", int64_t{index}, action, arguments).toInt();
  }
};

// Torch makes these hooks as it is imported, and has no way to replace them.
template <class Ours, class Theirs>
void rebuild_as(const Theirs& existing) {
  static_assert(sizeof(Ours) == sizeof(Theirs));
  new (const_cast<Theirs*>(&existing)) Ours;
}

}  // namespace remotedev
