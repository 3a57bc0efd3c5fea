// The worker's core: it runs the ops and frees of a batch with no Python. `worker/core.py` loads
// it.
//
// Python's table stays the only state. Whatever is not plain is handed back before it has any
// effect, so `worker/runner.py` defines what a command means.

#define AT_PER_OPERATOR_HEADERS
#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <vector>

#include "checksum.h"
#include "python_abi.h"

// Their header would double the time of the build.
namespace at::autocast {
void set_autocast_enabled(c10::DeviceType, bool);
c10::ScalarType get_autocast_dtype(c10::DeviceType);
void set_autocast_dtype(c10::DeviceType, c10::ScalarType);
}  // namespace at::autocast

namespace remotedev {
namespace {

constexpr uint64_t kHandleMask = ~uint64_t{0} << 40U;

// What `core.py` hands over, for good.
struct Given {
  PyObject *tuple_type, *int_type, *tensor_type, *none, *conform;
  size_t header_bytes;  // Of a Python object. In a tensor, the C++ one comes next.
} given;

struct LeftToPython : std::exception {};
struct PythonRaised : std::exception {};

PyObject* item(PyObject* tuple, std::ptrdiff_t index) { return PyTuple_GetItem(tuple, index); }

int64_t integer(PyObject* tuple, std::ptrdiff_t index) {
  return PyLong_AsLongLong(item(tuple, index));
}

bool is_a(PyObject* object, PyObject* type) { return Ref(PyObject_Type(object)).get() == type; }

const at::Tensor& unpacked(PyObject* tensor) {
  return *reinterpret_cast<const at::Tensor*>(reinterpret_cast<char*>(tensor) + given.header_bytes);
}

c10::ScalarType dtype_from(PyObject* dtype) {
  return torch::jit::toIValue({dtype}, c10::ScalarTypeType::get(), {}).toScalarType();
}

struct Meta {
  Ref object;  // Interned, so that an entry's is compared by identity.
  c10::ScalarType dtype = c10::ScalarType::Undefined;
  c10::DimVector sizes, strides;
  int64_t extent = 0;  // In elements.

  Meta() = default;
  explicit Meta(PyObject* meta) : object(Ref::share(meta)), dtype(dtype_from(item(meta, 0))) {
    extent = 1;
    for (std::ptrdiff_t dim = 0; dim < PyTuple_Size(item(meta, 1)); ++dim) {
      sizes.push_back(integer(item(meta, 1), dim));
      strides.push_back(integer(item(meta, 2), dim));
      extent = extent > 0 && sizes.back() > 0 ? extent + (sizes.back() - 1) * strides.back() : 0;
    }
  }

  bool describes(const at::Tensor& tensor) const {
    return tensor.defined() && tensor.scalar_type() == dtype && tensor.sizes().equals(sizes) &&
           tensor.strides().equals(strides);
  }
};

// The tensor of a storage's entry, unless that is missing or opaque.
const at::Tensor* base_of(PyObject* entry) {
  const bool is_plain =
      entry != nullptr && is_a(entry, given.tuple_type) && is_a(item(entry, 1), given.tensor_type);
  return is_plain ? &unpacked(item(entry, 1)) : nullptr;
}

// As `Store.view`. It is undefined if only that can make it.
at::Tensor tensor_at(PyObject* table, PyObject* address, const Meta& meta) {
  const int64_t whole = PyLong_AsLongLong(address);
  const auto handle = static_cast<int64_t>(static_cast<uint64_t>(whole) & kHandleMask);
  const Ref key = handle == whole ? Ref::share(address) : Ref(PyLong_FromLongLong(handle));
  PyObject* entry = PyDict_GetItem(table, key.get());
  const at::Tensor* base = base_of(entry);
  if (base == nullptr) {
    return {};
  }
  if (handle == whole && item(entry, 0) == meta.object.get()) {
    return *base;
  }
  const c10::TensorImpl& source = *base->unsafeGetTensorImpl();
  const auto itemsize = static_cast<int64_t>(source.itemsize());
  const int64_t offset = (whole - handle) / itemsize;
  if (base->scalar_type() != meta.dtype || !(source.is_cpu() || source.is_cuda()) ||
      source.is_conj() || source.is_neg() || source.requires_grad() || !source.has_storage() ||
      (offset + meta.extent) * itemsize > static_cast<int64_t>(source.storage().nbytes())) {
    return {};
  }
  at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      c10::TensorImpl::VIEW, c10::Storage(source.storage()), source.key_set(), source.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(meta.sizes, meta.strides, offset);
  if (!base->is_inference()) {
    view.unsafeGetTensorImpl()->set_version_counter(source.version_counter());
  }
  return view;
}

// Where one argument comes from. `core.py` describes it as (kind, detail).
class Slot {
 public:
  // The first five are those of `protocol/templates.py`.
  enum Kind : uint8_t { kConstant, kValue, kTensor, kHostTensor, kList, kDefault = 255 };

  Slot(const c10::Argument& declared, PyObject* slot)
      : declared_(declared), kind_(static_cast<Kind>(integer(slot, 0))) {
    PyObject* detail = item(slot, 1);
    const c10::TypePtr& type = declared.type();
    const bool is_optional = type->kind() == c10::TypeKind::OptionalType;
    const c10::TypePtr& inner = is_optional ? type->containedTypes()[0] : type;
    if (kind_ == kDefault && declared.default_value().has_value()) {
      constant_ = declared.default_value().value_or(c10::IValue());
    } else if (kind_ == kConstant) {
      constant_ = value_for(declared, detail);
    } else if (kind_ == kValue) {
      position_ = PyLong_AsLongLong(detail);
      wraps_ = inner->kind() == c10::TypeKind::TensorType;
    } else if (kind_ == kTensor && inner->kind() == c10::TypeKind::TensorType) {
      position_ = integer(detail, 0);
      meta_ = Meta(item(detail, 1));
    } else if (kind_ == kList && inner->kind() == c10::TypeKind::ListType) {
      declared_ = c10::Argument("", inner->containedTypes()[0]);
      for (std::ptrdiff_t index = 0; index < PyTuple_Size(detail); ++index) {
        items_.emplace_back(declared_, item(detail, index));
      }
    } else {
      throw LeftToPython();
    }
  }

  // False if only Python can make the argument, or say what is wrong with it.
  template <class Values>
  bool add_to(Values& values, PyObject* table, PyObject* command) const {
    if (kind_ == kTensor) {
      at::Tensor tensor = tensor_at(table, item(command, position_), meta_);
      const bool is_made = tensor.defined();
      values.emplace_back(std::move(tensor));
      return is_made;
    }
    if (kind_ == kList) {
      c10::impl::GenericList list(declared_.type());
      list.reserve(items_.size());
      values.emplace_back(list);
      return std::all_of(items_.begin(), items_.end(),
                         [&](const Slot& slot) { return slot.add_to(list, table, command); });
    }
    try {
      values.emplace_back(kind_ == kValue ? value(item(command, position_)) : constant_);
      return true;
    } catch (const std::exception&) {
      PyErr_Clear();
      return false;
    }
  }

 private:
  c10::IValue value(PyObject* object) const {
    if (!wraps_) {
      return value_for(declared_, object);
    }
    return at::native::wrapped_scalar_tensor(
        torch::jit::toIValue({object}, c10::NumberType::get(), {}).toScalar());
  }

  c10::Argument declared_;  // For a list, that of its items.
  Kind kind_;
  c10::IValue constant_;
  std::ptrdiff_t position_ = 0;
  bool wraps_ = false;  // Whether it is a number that stands for a tensor.
  Meta meta_;
  std::vector<Slot> items_;
};

class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() { PyEval_RestoreThread(state_); }

 private:
  void* state_;
};

class Autocasting {
 public:
  Autocasting(c10::DeviceType type, c10::ScalarType dtype)
      : type_(type), earlier_(at::autocast::get_autocast_dtype(type)) {
    at::autocast::set_autocast_dtype(type, dtype);
    at::autocast::set_autocast_enabled(type, true);
  }
  Autocasting(const Autocasting&) = delete;
  Autocasting& operator=(const Autocasting&) = delete;
  ~Autocasting() {
    at::autocast::set_autocast_enabled(type_, false);
    at::autocast::set_autocast_dtype(type_, earlier_);
  }

 private:
  c10::DeviceType type_;
  c10::ScalarType earlier_;
};

// A template whose first calls have passed the checks that one call settles for good.
class Runner {
 public:
  Runner(const char* name, const char* overload, PyObject* description)
      : op_(c10::Dispatcher::singleton().findSchemaOrThrow(name, overload)),
        table_(Ref::share(item(description, 0))) {
    std::ptrdiff_t index = 0;
    for (const auto& declared : op_.schema().arguments()) {
      slots_.emplace_back(declared, item(item(description, 1), index++));
    }
    PyObject* outputs = item(description, 2);
    for (index = 0; index < PyTuple_Size(outputs); ++index) {
      PyObject* each = item(outputs, index);
      outputs_.push_back({static_cast<size_t>(integer(each, 0)), integer(each, 1),
                          Meta(item(each, 2)), Ref::share(item(each, 3))});
    }
    if (item(description, 3) != given.none) {
      autocast_ = dtype_from(item(description, 3));
      device_type_ = integer(description, 4) != 0 ? c10::kCUDA : c10::kCPU;
    }
  }

  // False if it has done nothing, and Python must run the command.
  bool run(PyObject* command) const {
    torch::jit::Stack stack;
    stack.reserve(slots_.size());
    for (const Slot& slot : slots_) {
      if (!slot.add_to(stack, table_.get(), command)) {
        return false;
      }
    }
    {
      const WithoutGil released;  // The thread that reads ahead must go on during a long op.
      std::optional<Autocasting> autocasting;
      if (autocast_) {
        autocasting.emplace(device_type_, *autocast_);
      }
      op_.callBoxed(stack);
    }
    c10::SmallVector<const c10::IValue*, 4> leaves;
    for (const c10::IValue& result : stack) {
      for (const auto& leaf : result.isList() ? result.toListRef() : c10::ArrayRef(result)) {
        leaves.push_back(&leaf);
      }
    }
    for (const Output& output : outputs_) {
      TORCH_CHECK_INDEX(output.index < leaves.size(), "the op returned too few results");
      const c10::IValue& leaf = *leaves[output.index];
      keep(output, leaf.isNone() ? at::Tensor() : leaf.toTensor(), command);
    }
    return true;
  }

 private:
  struct Output {
    size_t index;
    std::ptrdiff_t position;
    Meta meta;
    Ref is_opaque;
  };

  void keep(const Output& output, const at::Tensor& tensor, PyObject* command) const {
    const Ref wrapped(THPVariable_Wrap(tensor));
    if (wrapped.get() == nullptr) {
      throw PythonRaised();
    }
    PyObject* meta = output.meta.object.get();
    const Ref entry(output.meta.describes(tensor)
                        ? PyTuple_Pack(2, meta, wrapped.get())
                        : PyObject_CallFunctionObjArgs(given.conform, wrapped.get(), meta,
                                                       output.is_opaque.get(), nullptr));
    if (entry.get() == nullptr ||
        PyDict_SetItem(table_.get(), item(command, output.position), entry.get()) != 0) {
      throw PythonRaised();
    }
  }

  c10::OperatorHandle op_;
  Ref table_;
  std::vector<Slot> slots_;
  std::vector<Output> outputs_;
  std::optional<c10::ScalarType> autocast_;
  c10::DeviceType device_type_ = c10::kCPU;
};

Runner* runner_in(PyObject* capsule) {
  return static_cast<Runner*>(PyCapsule_GetPointer(capsule, nullptr));
}

bool ran(PyObject* table, PyObject* command) {
  static PyObject* const compiled = PyUnicode_InternFromString("compiled");
  PyObject* runner = PyDict_GetItem(table, item(command, 0));  // A message starts with its name.
  if (runner == nullptr) {
    return false;
  }
  const Ref capsule(PyObject_GetAttr(runner, compiled));
  if (capsule.get() == nullptr) {
    PyErr_Clear();
    return false;
  }
  return capsule.get() != given.none && runner_in(capsule.get())->run(command);
}

bool freed(PyObject* table, PyObject* exposed, PyObject* reserved, PyObject* handle) {
  if (PyDict_GetItem(exposed, handle) != nullptr || PyDict_GetItem(reserved, handle) != nullptr) {
    return false;
  }
  if (PyDict_DelItem(table, handle) != 0) {
    PyErr_Clear();
  }
  return true;
}

template <class Body>
PyObject* raising(const Body& body) {
  return guarded([&]() -> PyObject* {
    try {
      return body();
    } catch (const PythonRaised&) {
      return nullptr;
    }
  });
}

}  // namespace
}  // namespace remotedev

extern "C" {

// Returns the address of `sample`'s implementation, by which the caller checks `header_bytes`.
const void* start(PyObject* objects, size_t header_bytes, PyObject* sample) {
  using namespace remotedev;
  Py_IncRef(objects);
  given = {item(objects, 0), item(objects, 1), item(objects, 2),
           item(objects, 3), item(objects, 4), header_bytes};
  return unpacked(sample).unsafeGetTensorImpl();
}

// None for a template that only Python can run.
PyObject* compile(const char* name, const char* overload, PyObject* description) {
  using namespace remotedev;
  try {
    return PyCapsule_New(new Runner(name, overload, description), nullptr,
                         [](PyObject* capsule) { delete runner_in(capsule); });
  } catch (const std::exception&) {
    PyErr_Clear();
    return Ref::share(given.none).release();
  }
}

// Returns the command if Python must run it, or else None.
PyObject* run_one(PyObject* capsule, PyObject* command) {
  using namespace remotedev;
  return raising([&] {
    return Ref::share(runner_in(capsule)->run(command) ? given.none : command).release();
  });
}

// Takes commands from an iterator up to the first that Python must run, and returns that, or None.
PyObject* run_many(PyObject* commands, PyObject* table, PyObject* exposed, PyObject* reserved) {
  using namespace remotedev;
  return raising([&] {
    for (Ref command(PyIter_Next(commands)); command.get() != nullptr;
         command = Ref(PyIter_Next(commands))) {
      if (!(is_a(command.get(), given.int_type) ? freed(table, exposed, reserved, command.get())
                                                : ran(table, command.get()))) {
        return command.release();
      }
    }
    return Ref::share(given.none).release();
  });
}

}  // extern "C"
