// The current device, and each worker's one stream.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <algorithm>
#include <atomic>
#include <limits>

#include "services.h"

namespace remotedev {

inline std::atomic<int> device_count = 0;
inline std::atomic<c10::DeviceIndex> default_index = 0;

// A thread that has not chosen a device follows the default, which moves on when a worker closes.
constexpr c10::DeviceIndex kFollowing = -1;
inline thread_local c10::DeviceIndex thread_index = kFollowing;
inline thread_local bool has_chosen = false;

inline c10::DeviceIndex current_index() {
  return thread_index == kFollowing ? default_index.load() : thread_index;
}

inline c10::DeviceIndex or_current(c10::DeviceIndex index) {
  return index < 0 ? current_index() : index;
}

inline void visit(c10::DeviceIndex index) {
  thread_index = has_chosen || index != default_index ? index : kFollowing;
}

inline void choose(c10::DeviceIndex index) {
  has_chosen = has_chosen || thread_index == kFollowing;  // Otherwise this is inside a visit.
  visit(index);
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  c10::Device getDevice() const override { return {kType, current_index()}; }

  c10::DeviceIndex deviceCount() const noexcept override {
    constexpr int most = std::numeric_limits<c10::DeviceIndex>::max();
    return static_cast<c10::DeviceIndex>(std::min(device_count.load(), most));
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device earlier = getDevice();
    uncheckedSetDevice(device);
    return earlier;
  }
  void setDevice(c10::Device device) const override {
    if (device.index() >= device_count) {
      ask("remotedev::require_device", int64_t{device.index()});
    }
    choose(or_current(device.index()));
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    visit(or_current(device.index()));
  }

  // One stream is a legal schedule for any program, so events have nothing to order.
  c10::Stream getStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, {kType, or_current(device.index())});
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream getNewStream(c10::Device device, int) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }
  void block(void*, const c10::Stream&) const override {}

  // An event is its device's index.
  void record(void** event, const c10::Stream& stream, c10::DeviceIndex,
              c10::EventFlag) const override {
    if (*event == nullptr) {
      *event = new c10::DeviceIndex(stream.device_index());
    }
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<c10::DeviceIndex*>(event);
  }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) {
      synchronizeDevice(*static_cast<c10::DeviceIndex*>(event));
    }
  }
  bool queryEvent(void* event) const override {
    synchronizeEvent(event);
    return true;
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    synchronizeDevice(stream.device_index());
  }
  bool queryStream(const c10::Stream& stream) const override {
    synchronizeStream(stream);
    return true;
  }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    ask("remotedev::synchronize", int64_t{or_current(index)});
  }
};

}  // namespace remotedev
