// A random generator whose state is on the worker.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <vector>

#include "guard.h"
#include "services.h"

namespace remotedev {

class Generator final : public c10::GeneratorImpl {
 public:
  // The token's storage owns the worker's generator. With none, this is the device's own.
  Generator(c10::DeviceIndex index, at::Tensor token)
      : GeneratorImpl({device_type, index}, c10::DispatchKeySet(dense_key)),
        token_(std::move(token)) {}

  static c10::intrusive_ptr<Generator> fresh(c10::DeviceIndex index) {
    index = or_current(index);
    auto token = ask("remotedev::new_generator", int64_t{index}).toTensor();
    return c10::make_intrusive<Generator>(index, std::move(token));
  }

  int64_t handle() const {
    return token_.defined() ? reinterpret_cast<int64_t>(token_.storage().data()) : 0;
  }

  uint64_t current_seed() const override { return get_number("seed"); }
  void set_current_seed(uint64_t seed) override { set_number("seed", seed); }
  uint64_t get_offset() const override { return get_number("offset"); }
  void set_offset(uint64_t offset) override { set_number("offset", offset); }

  uint64_t seed() override {
    const uint64_t drawn = c10::detail::getNonDeterministicRandom();
    set_current_seed(drawn);
    return drawn;
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return ask("remotedev::get_random_state", index(), handle()).toTensor().getIntrusivePtr();
  }
  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    const auto* bytes = static_cast<const uint8_t*>(state.data());
    const std::vector<int64_t> values(bytes, bytes + state.numel());
    ask("remotedev::set_random_state", index(), handle(), values);
  }
  c10::intrusive_ptr<c10::GeneratorImpl> graphsafe_get_state() const override {
    auto twin = fresh(device_.index());
    ask("remotedev::share_random", index(), handle(), twin->handle());
    return twin;
  }
  void graphsafe_set_state(const c10::intrusive_ptr<c10::GeneratorImpl>& other) override {
    TORCH_CHECK(other->device() == device_, "Expected a generator of ", device_, ", but got ",
                other->device());
    ask("remotedev::share_random", index(), static_cast<const Generator&>(*other).handle(),
        handle());
  }

 private:
  int64_t index() const { return device_.index(); }

  uint64_t get_number(const char* part) const {
    return static_cast<uint64_t>(ask("remotedev::get_random", index(), handle(), part).toInt());
  }
  void set_number(const char* part, uint64_t value) const {
    ask("remotedev::set_random", index(), handle(), part, static_cast<int64_t>(value));
  }
  Generator* clone_impl() const override {
    const auto twin = fresh(device_.index());
    twin->set_state(*get_state());
    return new Generator(device_.index(), twin->token_);
  }

  at::Tensor token_;
};

inline const at::Generator& default_generator(c10::DeviceIndex index) {
  static const auto* all = [] {
    auto* made = new std::vector<at::Generator>;
    for (int each = 0; each <= std::numeric_limits<c10::DeviceIndex>::max(); ++each) {
      made->push_back(
          at::make_generator<Generator>(static_cast<c10::DeviceIndex>(each), at::Tensor()));
    }
    return made;
  }();
  return all->at(static_cast<size_t>(or_current(index)));
}

}  // namespace remotedev
