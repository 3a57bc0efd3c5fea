// Notices that one of torch's switches may have changed. Python finds out which.
#pragma once

#include <ATen/Context.h>

#include <array>
#include <cstring>
#include <limits>

#include "python.h"

namespace remotedev {

class SettingsWatch {
 public:
  // `with_precisions` is for ops that multiply matrices or convolve.
  void check(bool with_precisions) {
    if (const Glance now = glance(with_precisions); now != seen_[with_precisions]) {
      call(shared.follow_settings, Ref(PyBool_FromLong(with_precisions)).get());
      seen_[with_precisions] = now;
    }
  }

  // For Python, which follows them itself if this is true.
  bool notice() {
    const Glance now = glance(true);
    return std::exchange(seen_[2], now) != now;
  }

  void forget() {
    seen_ = {};
    ++changes_;
  }

  int64_t changes() const { return changes_; }

 private:
  using Glance = std::array<unsigned char, sizeof(at::Context) + 8>;

  static Glance glance(bool with_precisions) {
    const at::Context& context = at::globalContext();
    Glance now{};
    std::memcpy(now.data(), static_cast<const void*>(&context), sizeof context);
    auto* more = now.data() + sizeof context;
    const volatile double tiny = std::numeric_limits<double>::min();
    *more++ = tiny * 0.5 == 0;
    *more++ = static_cast<unsigned char>(c10::get_default_dtype_as_scalartype());
    if (with_precisions) {  // They are in a table outside the context's own bytes.
      for (const auto backend : {at::Float32Backend::CUDA, at::Float32Backend::MKLDNN}) {
        for (const auto op : {at::Float32Op::MATMUL, at::Float32Op::CONV, at::Float32Op::RNN}) {
          *more++ = static_cast<unsigned char>(context.float32Precision(backend, op));
        }
      }
    }
    return now;
  }

  std::array<Glance, 3> seen_{};
  int64_t changes_ = 0;
};

inline SettingsWatch settings;

}  // namespace remotedev
