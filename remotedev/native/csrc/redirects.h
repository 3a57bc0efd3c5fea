// Repeats a Python kernel's choice of which ops or kernel serve a call.
#pragma once

#include <variant>
#include <vector>

#include "kernels.h"

namespace remotedev {

// The ops that serve a call, in order. With none, torch's usual kernel does.
class Redirect {
 public:
  // `steps` is a trace from `ops/redirects.py`.
  explicit Redirect(PyObject* steps) {
    for (std::ptrdiff_t index = 0; index < PyTuple_Size(steps); ++index) {
      PyObject* step = PyTuple_GetItem(steps, index);
      const auto text = [step](int part) {
        return torch::jit::toIValue({PyTuple_GetItem(step, part)}, c10::StringType::get(), {});
      };
      const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(text(0).toStringRef().c_str(),
                                                                     text(1).toStringRef().c_str());
      steps_.push_back({op, arguments_of(op, PyTuple_GetItem(step, 2))});
    }
  }

  bool is_empty() const { return steps_.empty(); }

  c10::IValue run(c10::ArrayRef<c10::IValue> given) const {
    c10::SmallVector<c10::IValue, 16> values(given.begin(), given.end());
    torch::jit::Stack stack;
    for (const Step& step : steps_) {
      stack.clear();
      for (const auto& argument : step.arguments) {
        stack.push_back(argument.index() == 0 ? values[std::get<0>(argument)]
                                              : std::get<1>(argument));
      }
      for (size_t place = given.size(); place < values.size(); ++place) {
        if (last_users_.count(place) == 0 ||
            last_users_.at(place) <= values.size() - given.size()) {
          values[place] = {};  // Its memory is free as soon as it would be natively.
        }
      }
      step.op.callBoxed(stack);
      values.push_back(std::move(stack.front()));
    }
    return std::move(values.back());
  }

 private:
  enum Source : uint8_t { kTensor, kConstant, kDefault };  // As in `ops/redirects.py`.
  // A place among the call's arguments and then the steps' results, or a constant.
  using Argument = std::variant<size_t, c10::IValue>;
  struct Step {
    c10::OperatorHandle op;
    std::vector<Argument> arguments;
  };

  std::vector<Argument> arguments_of(const c10::OperatorHandle& op, PyObject* sources) {
    std::vector<Argument> arguments;
    for (const auto& declared : op.schema().arguments()) {
      PyObject* source = PyTuple_GetItem(sources, static_cast<std::ptrdiff_t>(arguments.size()));
      const int64_t kind = PyLong_AsLongLong(PyTuple_GetItem(source, 0));
      PyObject* detail = PyTuple_GetItem(source, 1);
      if (kind == kTensor) {
        const size_t place = PyLong_AsUnsignedLong(detail);
        arguments.emplace_back(std::in_place_index<0>, place);
        last_users_[place] = steps_.size();
      } else {
        arguments.emplace_back(kind == kConstant
                                   ? value_for(declared, detail)
                                   : declared.default_value().value_or(c10::IValue()));
      }
    }
    return arguments;
  }

  std::vector<Step> steps_;
  std::unordered_map<size_t, size_t> last_users_;  // For each place, the index of a step.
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
    if (redirect->is_empty()) {
      return usual_.callBoxed(op, keys, stack);
    }
    c10::IValue result = redirect->run(given);
    torch::jit::drop(*stack, given.size());
    stack->push_back(std::move(result));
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
        // A trace cannot tell apart two places that held the same tensor.
        const auto* first = std::find_if(given.begin(), &value, [&](const c10::IValue& other) {
          return other.isTensor() && other.toTensor().is_same(tensor);
        });
        described.put(tensor.requires_grad(), first - given.begin());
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
