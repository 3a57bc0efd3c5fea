// Repeats a Python kernel's choice of which op or kernel serves a call.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "kernels.h"

namespace remotedev {

struct Redirect {
  // The numbers are those of `ops/redirects.py`.
  enum Word : uint8_t { kGiven, kDefault, kNone, kBool, kReal };

  std::optional<c10::OperatorHandle> op;                     // With none, torch's usual kernel.
  std::vector<std::variant<size_t, c10::IValue>> arguments;  // A position, or a constant.

  // `words` has a kind and a number for each argument.
  Redirect(const char* name, const char* overload, const double* words) {
    if (*name == 0) {
      return;
    }
    op = c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
    for (const auto& declared : op->schema().arguments()) {
      const auto kind = static_cast<Word>(*words++);
      const double value = *words++;
      if (kind == kGiven) {
        arguments.emplace_back(std::in_place_index<0>, static_cast<size_t>(value));
      } else {
        arguments.emplace_back(kind == kDefault ? declared.default_value().value_or(c10::IValue())
                               : kind == kBool  ? c10::IValue(value != 0)
                               : kind == kReal  ? c10::IValue(value)
                                                : c10::IValue());
      }
    }
  }
};

class ChoosingKernel final : public c10::OperatorKernel {
 public:
  ChoosingKernel(c10::SafeKernelFunction usual, c10::DispatchKey python)
      : usual_(std::move(usual)), python_(python) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    const auto given = torch::jit::last(*stack, op.schema().arguments().size());
    std::shared_ptr<const Redirect> redirect;
    {
      const Gil held;
      Call described;
      const bool has_key = !is_predicting && describe(op, given, described);
      redirect = has_key ? redirects_.find(described.key) : nullptr;
      if (redirect == nullptr) {
        return Miss<Redirect>{op, has_key ? &described : nullptr, redirects_}.hand_to(python_,
                                                                                      stack);
      }
    }
    if (!redirect->op) {
      return usual_.callBoxed(op, keys, stack);
    }
    torch::jit::Stack inner;
    inner.reserve(redirect->arguments.size());
    for (const auto& argument : redirect->arguments) {
      inner.push_back(argument.index() == 0 ? given[std::get<0>(argument)] : std::get<1>(argument));
    }
    redirect->op->callBoxed(inner);
    torch::jit::drop(*stack, given.size());
    stack->push_back(std::move(inner.front()));
  }

 private:
  // A choice may also depend on gradients, on the thread's modes and on torch's switches.
  static bool describe(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> given,
                       Call& described) {
    const auto backend = c10::toBackendComponent(dense_key);
    const auto plain = c10::DispatchKeySet(dense_key) |
                       c10::getAutogradRelatedKeySetFromBackend(backend) |
                       c10::getAutocastRelatedKeySetFromBackend(backend);
    for (const auto& value : given) {
      if (value.isTensor() && value.toTensor().defined()) {
        const at::Tensor& tensor = value.toTensor();
        if (!plain.isSupersetOf(tensor.key_set()) || tensor._fw_grad(0).defined()) {
          return false;
        }
        described.put(tensor.requires_grad());
      }
    }
    if (!described.describe(op.schema(), given, /*exact=*/true)) {
      return false;
    }
    settings.check(false);
    const auto modes = c10::impl::tls_local_dispatch_key_set();
    described.put(settings.changes(), c10::GradMode::is_enabled(), modes.included_.raw_repr(),
                  modes.excluded_.raw_repr());
    return true;
  }

  c10::SafeKernelFunction usual_;
  c10::DispatchKey python_;
  Memo<Redirect> redirects_;
};

}  // namespace remotedev
