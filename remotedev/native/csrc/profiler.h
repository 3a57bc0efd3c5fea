// Gives torch's profiler the worker's time for each op, as the time between two marks.
#pragma once

#include <torch/csrc/profiler/stubs/base.h>

#include "guard.h"
#include "services.h"

namespace remotedev {

struct Profiler final : torch::profiler::impl::ProfilerStubs {
  using Mark = torch::profiler::impl::ProfilerVoidEventStub;

  bool enabled() const override { return true; }

  void record(c10::DeviceIndex* device, Mark* mark, int64_t*) const override {
    if (device != nullptr) {
      *device = current_index();
    }
    *mark = std::make_shared<at::Tensor>(ask("remotedev::mark").toTensor());
  }
  float elapsed(const Mark* start, const Mark* end) const override {
    const auto token = [](const Mark* mark) { return *static_cast<at::Tensor*>(mark->get()); };
    return static_cast<float>(
        ask("remotedev::microseconds_between", token(start), token(end)).toDouble());
  }

  void mark(const char*) const override {}
  void rangePush(const char*) const override {}
  void rangePop() const override {}
  void onEachDevice(std::function<void(int)>) const override {}
  void synchronize() const override {}
};

}  // namespace remotedev
