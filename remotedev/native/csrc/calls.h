// Splits a call into a key and its values, as `ops/signatures.py` does. The key may tell more
// calls apart than Python's signature, but never fewer.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DefaultDtype.h>

#include <cstring>
#include <memory>
#include <unordered_map>

#include "tensors.h"

// Their header would double the time of the build.
namespace at::autocast {
bool is_autocast_enabled(c10::DeviceType);
c10::ScalarType get_autocast_dtype(c10::DeviceType);
at::Tensor cached_cast(c10::ScalarType, const at::Tensor&, c10::DeviceType);
}  // namespace at::autocast

namespace remotedev {

using Key = c10::SmallVector<int64_t, 96>;

// Goes up when an index may have come to mean another worker.
inline int64_t generation = 0;

// What Python has answered for keys of one op.
template <class Answer>
class Memo {
 public:
  std::shared_ptr<const Answer> find(const Key& key) const {
    const auto found = entries_.find(hash(key));
    return found != entries_.end() && key == found->second.first ? found->second.second : nullptr;
  }

  void add(const Key& key, std::shared_ptr<const Answer> answer) {
    Entries dropped;  // Their deaths run Python, so they wait until this is whole.
    if (entries_.size() >= kMost) {
      dropped.swap(entries_);
    }
    auto& entry = entries_[hash(key)];
    entry.first = key;
    entry.second.swap(answer);
  }

 private:
  static constexpr size_t kMost = 1024;

  static uint64_t hash(const Key& key) {
    uint64_t mixed = 0;
    for (const int64_t word : key) {
      mixed = ((mixed << 7U | mixed >> 57U) ^ static_cast<uint64_t>(word)) * 0x9E3779B97F4A7C15;
    }
    return mixed;
  }

  using Entries = std::unordered_map<uint64_t, std::pair<Key, std::shared_ptr<const Answer>>>;
  Entries& entries_ = *new Entries;  // Never freed: torch drops its kernels after Python has ended.
};

class Call {
 public:
  Key key;
  c10::SmallVector<Ref, 12> values;

  // False for a call that only Python can describe.
  bool describe(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> given, bool exact) {
    const auto modes = c10::impl::tls_local_dispatch_key_set();
    if (modes.included_.has(c10::DispatchKey::Tracer)) {
      return false;
    }
    exact_ = exact;
    const bool casts = at::autocast::is_autocast_enabled(device_type);
    put(generation, c10::get_default_dtype_as_scalartype(),
        modes.excluded_.has(c10::DispatchKey::ADInplaceOrView),
        casts ? at::autocast::get_autocast_dtype(device_type) : c10::ScalarType::Undefined);
    // Torch does not show Python the defaults at the end, nor those among keywords.
    const auto& declared = schema.arguments();
    size_t shown = given.size();
    while (shown > 0 && (declared[shown - 1].kwarg_only() ||
                         is_default(declared[shown - 1], given[shown - 1]))) {
      --shown;
    }
    for (size_t i = 0; i < given.size(); ++i) {
      if (i >= shown && is_default(declared[i], given[i])) {
        put(kDefault);
      } else if (!add(given[i], !exact && holds_numbers(*declared[i].type()))) {
        return false;
      }
    }
    return is_placed_;
  }

  template <class... Words>
  void put(Words... words) {
    (key.push_back(static_cast<int64_t>(words)), ...);
  }

  // The command: the template's handle, then the values.
  Ref command(const Ref& handle) const {
    Ref made = checked(PyTuple_New(static_cast<std::ptrdiff_t>(values.size() + 1)));
    std::ptrdiff_t position = 0;
    PyTuple_SetItem(made.get(), position++, Ref(handle).release());
    for (const Ref& value : values) {
      PyTuple_SetItem(made.get(), position++, Ref(value).release());
    }
    return made;
  }

 private:
  enum Mark : uint8_t { kDefault, kNone, kTensor, kInt, kBool, kFloat, kList, kText, kDevice };

  static bool is_default(const c10::Argument& declared, const c10::IValue& value) {
    return declared.default_value().has_value() && *declared.default_value() == value;
  }

  static bool holds_numbers(const c10::Type& type) {
    if (type.kind() == c10::TypeKind::OptionalType || type.kind() == c10::TypeKind::ListType) {
      return holds_numbers(*type.containedTypes()[0]);
    }
    return type.kind() == c10::TypeKind::NumberType || type.kind() == c10::TypeKind::TensorType;
  }

  static Ref to_python(const c10::IValue& value) {
    if (value.isInt()) {
      return number(value.toInt());
    }
    return checked(value.isBool() ? PyBool_FromLong(value.toBool())
                                  : PyFloat_FromDouble(value.toDouble()));
  }

  static bool is_number(const c10::IValue& x) { return x.isInt() || x.isBool() || x.isDouble(); }

  void put_number(const c10::IValue& value, bool with_value) {
    put(value.isInt() ? kInt : value.isBool() ? kBool : kFloat);
    if (with_value && value.isDouble()) {
      const double real = value.toDouble();
      std::memcpy(&key.emplace_back(), &real, sizeof real);
    } else if (with_value) {
      put(value.isInt() ? value.toInt() : int64_t{value.toBool()});
    }
  }

  bool add(const c10::IValue& value, bool is_data) {
    if (value.isTensor()) {
      return add_tensor(value.toTensor());
    }
    if (is_number(value)) {
      const bool varies = is_data || value.isDouble();
      put_number(value, exact_ || !varies);
      if (varies) {
        values.push_back(to_python(value));
      }
    } else if (value.isNone()) {
      put(kNone);
    } else if (value.isList()) {
      return add_list(value.toListRef(), is_data);
    } else if (value.isString()) {
      put(kText, value.toStringRef().size());
      key.append(value.toStringRef().begin(), value.toStringRef().end());
    } else if (value.isDevice() && value.toDevice().type() == device_type) {
      put(kDevice, or_current(value.toDevice().index()));
      is_placed_ = true;
    } else {
      return false;
    }
    return true;
  }

  bool add_list(c10::ArrayRef<c10::IValue> items, bool is_data) {
    put(kList, items.size());
    if (items.empty() || !is_number(items[0])) {
      return std::all_of(items.begin(), items.end(), [this](const c10::IValue& item) {
        return (item.isTensor() || item.isNone()) && add(item, false);
      });
    }
    if (is_data) {
      values.push_back(checked(PyList_New(0)));
    }
    for (const auto& item : items) {
      if (!is_number(item)) {
        return false;
      }
      put_number(item, !is_data);
      if (is_data) {
        PyList_Append(values.back().get(), to_python(item).get());
      }
    }
    return true;
  }

  bool add_tensor(const at::Tensor& tensor) {
    const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    if (!tensor.defined()) {
      return add({}, false);
    }
    if (impl.is_wrapped_number()) {
      return add(tensor.item(), true);
    }
    if (!impl.key_set().has(dense_key) || impl.is_python_dispatch() || !impl.has_storage()) {
      return false;
    }
    const c10::DataPtr& pointer = impl.storage().data_ptr();
    const Holding* holding = holding_of(pointer);
    const int64_t address = reinterpret_cast<int64_t>(pointer.get()) +
                            impl.storage_offset() * static_cast<int64_t>(impl.itemsize());
    const Ref target = holding != nullptr ? holding->target : target_at(address);
    values.push_back(holding != nullptr && holding->address == address ? holding->handle
                                                                       : number(address));
    put(kTensor, reinterpret_cast<int64_t>(target.get()), tensor.scalar_type(), impl.is_conj(),
        impl.is_neg(), impl.dim());
    key.append(impl.sizes().begin(), impl.sizes().end());
    key.append(impl.strides().begin(), impl.strides().end());
    is_placed_ = true;
    return target.get() != nullptr;
  }

  static Ref target_at(int64_t address) {
    static PyObject* const owner = PyUnicode_InternFromString("owner");
    PyObject* ref = PyDict_GetItem(shared.live, number(handle_in(address)).get());
    return ref != nullptr ? checked(PyObject_GetAttr(ref, owner)) : Ref();
  }

  bool exact_ = false;
  bool is_placed_ = false;
};

}  // namespace remotedev
