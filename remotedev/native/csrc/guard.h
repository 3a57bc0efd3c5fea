// The current device, streams and events.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <limits>
#include <utility>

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

inline thread_local std::array<c10::StreamId, std::numeric_limits<c10::DeviceIndex>::max() + 1>
    thread_streams{};

inline c10::Stream stream_of(c10::DeviceIndex index, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, {device_type, or_current(index)}, id);
}

inline const at::Tensor& token_of(void* event) { return *static_cast<at::Tensor*>(event); }

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return device_type; }
  c10::Device getDevice() const override { return {device_type, current_index()}; }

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

  // A worker has one real stream, a legal schedule for any program. These are only labels.
  c10::Stream getStream(c10::Device device) const override {
    const auto index = or_current(device.index());
    return stream_of(index, thread_streams.at(static_cast<size_t>(index)));
  }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return stream_of(device.index(), 0);
  }
  c10::Stream getNewStream(c10::Device device, int) const override {
    static std::atomic<c10::StreamId> made = 0;
    return stream_of(device.index(), ++made);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream earlier = getStream(stream.device());
    thread_streams.at(static_cast<size_t>(earlier.device_index())) = stream.id();
    return earlier;
  }
  void block(void*, const c10::Stream&) const override {}

  // An event is a token from Python.
  void record(void** event, const c10::Stream& stream, c10::DeviceIndex,
              c10::EventFlag flag) const override {
    const bool is_timed = flag == c10::EventFlag::BACKEND_DEFAULT;
    auto token = ask("remotedev::record_event", int64_t{stream.device_index()}, is_timed);
    destroyEvent(std::exchange(*event, new at::Tensor(std::move(token).toTensor())), 0);
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<at::Tensor*>(event);
  }
  bool queryEvent(void* event) const override {
    return event == nullptr || ask("remotedev::query_event", token_of(event)).toBool();
  }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) {
      ask("remotedev::synchronize_event", token_of(event));
    }
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    TORCH_CHECK(start != nullptr && end != nullptr, "Both events must be recorded first.");
    return ask("remotedev::milliseconds_between", token_of(start), token_of(end)).toDouble();
  }

  void synchronizeStream(const c10::Stream& stream) const override {
    synchronizeDevice(stream.device_index());
  }
  bool queryStream(const c10::Stream& stream) const override {
    return ask("remotedev::is_idle", int64_t{stream.device_index()}).toBool();
  }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    ask("remotedev::synchronize", int64_t{or_current(index)});
  }
};

}  // namespace remotedev
