// The fast path: kernels that repeat what Python did for an earlier call with the same key.
#pragma once

#include <torch/library.h>

#include <vector>

#include "calls.h"
#include "settings.h"

namespace remotedev {

// Python's kernels are registered under keys that no tensor has, and get the calls that miss.
constexpr auto kPythonDense = c10::DispatchKey::PrivateUse3;
constexpr auto kPythonAutograd = c10::DispatchKey::AutogradPrivateUse3;
constexpr auto kPythonAutocast = c10::DispatchKey::PrivateUse2;

// The call that a Python kernel is serving on this thread, for which it may cache an answer.
template <class Answer>
struct Miss {
  static inline thread_local const Miss* current = nullptr;

  const c10::OperatorHandle& op;
  const Call* call;  // Null if it has no key.
  Memo<Answer>& memo;

  void hand_to(c10::DispatchKey key, torch::jit::Stack* stack) const {
    const auto restore = [outer = std::exchange(current, this)](const void*) { current = outer; };
    const std::unique_ptr<const void, decltype(restore)> restoring(this, restore);
    op.callBoxedForDispatchKey(key, *stack);
  }

  static const Miss* of(const char* name) {
    const bool is_open = current != nullptr && current->call != nullptr;
    return is_open && c10::toString(current->op.operator_name()) == name ? current : nullptr;
  }
};

// The numbers are those of `ops/fast_path.py`.
enum Step : uint8_t { kArgument, kNew, kNothing, kInteger, kTensors, kCountWrites, kEnd };
constexpr uint64_t kHasGroups = 1, kAlwaysAfter = 2, kAfterIfNoted = 4;

struct Plan {
  Ref owner, handle, after;
  Lane lane;
  uint64_t flags;
  std::vector<int64_t> steps;
};

inline thread_local bool is_predicting = false;

class PlannedKernel final : public c10::OperatorKernel {
 public:
  explicit PlannedKernel(bool exact) : exact_(exact) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack* stack) {
    const Gil held;
    const auto given = torch::jit::last(*stack, op.schema().arguments().size());
    Call described;
    const bool has_key = !is_predicting && described.describe(op.schema(), given, exact_);
    const auto plan = has_key ? plans_.find(described.key) : nullptr;
    if (plan == nullptr) {
      return Miss<Plan>{op, has_key ? &described : nullptr, plans_}.hand_to(kPythonDense, stack);
    }
    settings.check((plan->flags & kHasGroups) != 0);
    c10::SmallVector<c10::IValue, 4> results;
    for (const int64_t* step = plan->steps.data(); *step != kEnd;) {
      if (*step == kCountWrites) {
        count_writes(given[static_cast<size_t>(step[1])]);
        step += 2;
      } else {
        results.push_back(build(step, *plan, given, described));
      }
    }
    submit(*plan, described);
    torch::jit::drop(*stack, given.size());
    std::move(results.begin(), results.end(), std::back_inserter(*stack));
  }

 private:
  static c10::IValue build(const int64_t*& step, const Plan& plan, c10::ArrayRef<c10::IValue> given,
                           Call& described) {
    switch (*step++) {
      case kArgument:
        return given[static_cast<size_t>(*step++)];
      case kInteger:
        return *step++;
      case kNew: {
        const int64_t* description = std::exchange(step, step + 4 + 2 * step[3]);
        described.values.push_back(call(shared.next_handle));
        return new_tensor(description, plan.lane, described.values.back());
      }
      case kTensors: {
        c10::List<at::Tensor> tensors;
        for (int64_t left = *step++; left > 0; --left) {
          tensors.push_back(build(step, plan, given, described).toTensor());
        }
        return tensors;
      }
      default:
        return at::Tensor();
    }
  }

  static void count_writes(const c10::IValue& tensors) {
    for (const auto& item : tensors.toListRef()) {
      if (!item.toTensor().is_inference()) {
        item.toTensor().unsafeGetTensorImpl()->bump_version();
      }
    }
  }

  // As `Queue.submit`.
  static void submit(const Plan& plan, const Call& described) {
    static PyObject* const flush_if_due = PyUnicode_InternFromString("flush_if_due");
    static PyObject* const append = PyUnicode_InternFromString("append");
    const Ref command = described.command(plan.handle);
    PyObject* queue = plan.lane.queue.get();
    if (PyThread_get_thread_ident() == shared.main_thread) {
      PyList_Append(plan.lane.items.get(), command.get());
    } else {
      call(checked(PyObject_GetAttr(queue, append)).get(), command.get());
    }
    if (is_due(plan.lane)) {
      call(checked(PyObject_GetAttr(queue, flush_if_due)).get());
    }
    if ((plan.flags & kAlwaysAfter) != 0 ||
        ((plan.flags & kAfterIfNoted) != 0 && is_noted(described.values[0]))) {
      call(plan.after.get(), command.get());
    }
  }

  static bool is_due(const Lane& lane) {
    static PyObject* const flush_at = PyUnicode_InternFromString("flush_at");
    static PyObject* const flush_by = PyUnicode_InternFromString("flush_by");
    const auto limit = [&](PyObject* name) {
      return checked(PyObject_GetAttr(lane.queue.get(), name));
    };
    return PyList_Size(lane.items.get()) >= PyLong_AsLongLong(limit(flush_at).get()) ||
           PyFloat_AsDouble(call(shared.clock).get()) >= PyFloat_AsDouble(limit(flush_by).get());
  }

  static bool is_noted(const Ref& address) {
    const Ref handle = number(handle_in(PyLong_AsLongLong(address.get())));
    return PyDict_GetItem(shared.new_tensors, handle.get()) != nullptr;
  }

  bool exact_;
  Memo<Plan> plans_;
};

// The dtype for each tensor argument. With none, autocast stays on for the ops inside this one.
using Casts = std::vector<c10::ScalarType>;

class AutocastKernel final : public c10::OperatorKernel {
 public:
  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    constexpr auto autocast = c10::DispatchKey::AutocastPrivateUse1;
    const auto first = stack->end() - static_cast<std::ptrdiff_t>(op.schema().arguments().size());
    std::shared_ptr<const Casts> casts;
    {
      const Gil held;
      Call described;
      Key& key = described.key;
      key = {generation, static_cast<int64_t>(at::autocast::get_autocast_dtype(device_type))};
      bool has_key = true;
      std::for_each(first, stack->end(), [&](const c10::IValue& value) {
        has_key = has_key && !value.isOptionalTensorList();
        if (value.isTensorList()) {
          for (const auto& item : value.toListRef()) {
            has_key = has_key && is_tensor(item);
            key.push_back(has_key ? kind_of(item.toTensor()) : 0);
          }
        }
        key.push_back(value.isNone() ? -1 : is_tensor(value) ? kind_of(value.toTensor()) : -2);
      });
      casts = has_key ? casts_.find(key) : nullptr;
      if (casts == nullptr) {
        return Miss<Casts>{op, has_key ? &described : nullptr, casts_}.hand_to(kPythonAutocast,
                                                                               stack);
      }
    }
    if (casts->empty()) {
      // A call by key, as after a miss, comes with the keys above this one too.
      return op.redispatchBoxed(
          keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, autocast), stack);
    }
    const c10::impl::ExcludeDispatchKeyGuard once(autocast);
    auto dtype = casts->begin();
    const auto cast = [&dtype](const c10::IValue& tensor) {
      return at::autocast::cached_cast(*dtype++, tensor.toTensor(), device_type);
    };
    std::for_each(first, stack->end(), [&](c10::IValue& value) {
      if (is_tensor(value)) {
        value = cast(value);
      } else if (value.isTensorList()) {
        c10::List<at::Tensor> tensors;
        for (const auto& item : value.toListRef()) {
          tensors.push_back(cast(item));
        }
        value = std::move(tensors);
      }
    });
    op.callBoxed(stack);
  }

 private:
  static bool is_tensor(const c10::IValue& value) {
    return value.isTensor() && value.toTensor().defined() &&
           !value.toTensor().unsafeGetTensorImpl()->is_wrapped_number();
  }

  static int64_t kind_of(const at::Tensor& tensor) {
    const int place = tensor.device().type() == device_type ? tensor.device().index() + 1 : 0;
    return int64_t{place} * 256 + static_cast<int64_t>(tensor.scalar_type());
  }

  Memo<Casts> casts_;
};

// For ops that only rearrange metadata.
inline void as_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

inline void register_kernel(const char* name, c10::DispatchKey key, torch::CppFunction kernel) {
  static auto* library = new torch::Library(torch::Library::IMPL, "aten", std::nullopt, "", 0);
  struct Silence final : c10::WarningHandler {  // A build may have a kernel for CUDA already.
    void process(const c10::Warning&) override {}
  } silence;
  const c10::WarningUtils::WarningHandlerGuard quietly(&silence);
  library->impl(name, torch::dispatch(key, std::move(kernel)));
}

}  // namespace remotedev
