// The little of Python's stable ABI that the cores use. Many systems lack Python's own headers.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>
#include <c10/util/python_stub.h>

#include <cstddef>
#include <exception>
#include <optional>
#include <utility>

extern "C" {
int Py_IsInitialized();
void Py_IncRef(PyObject*);
void Py_DecRef(PyObject*);
int PyGILState_Ensure();
void PyGILState_Release(int);
unsigned long PyThread_get_thread_ident();
PyObject* PyBool_FromLong(long);
PyObject* PyFloat_FromDouble(double);
double PyFloat_AsDouble(PyObject*);
PyObject* PyLong_FromLongLong(long long);
long long PyLong_AsLongLong(PyObject*);
unsigned long PyLong_AsUnsignedLong(PyObject*);
PyObject* PyUnicode_InternFromString(const char*);
PyObject* PyTuple_New(std::ptrdiff_t);
PyObject* PyTuple_GetItem(PyObject*, std::ptrdiff_t);
int PyTuple_SetItem(PyObject*, std::ptrdiff_t, PyObject*);
PyObject* PyList_New(std::ptrdiff_t);
int PyList_Append(PyObject*, PyObject*);
std::ptrdiff_t PyList_Size(PyObject*);
PyObject* PyDict_GetItem(PyObject*, PyObject*);
int PyDict_SetItem(PyObject*, PyObject*, PyObject*);
int PyDict_DelItem(PyObject*, PyObject*);
PyObject* PyObject_GetAttr(PyObject*, PyObject*);
PyObject* PyObject_CallFunctionObjArgs(PyObject*, ...);
int PyObject_RichCompareBool(PyObject*, PyObject*, int);
extern PyObject* PyExc_RuntimeError;
void PyErr_SetString(PyObject*, const char*);
void PyErr_Fetch(PyObject**, PyObject**, PyObject**);
void PyErr_NormalizeException(PyObject**, PyObject**, PyObject**);
int PyException_SetTraceback(PyObject*, PyObject*);
void PyErr_Clear();
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
PyObject* PyIter_Next(PyObject*);
PyObject* PyTuple_Pack(std::ptrdiff_t, ...);
std::ptrdiff_t PyTuple_Size(PyObject*);
PyObject* PyObject_Type(PyObject*);
PyObject* PyCapsule_New(void*, const char*, void (*)(PyObject*));
void* PyCapsule_GetPointer(PyObject*, const char*);
}

namespace pybind11 {
struct handle {
  PyObject* object;
};
}  // namespace pybind11

// From libtorch_python. Their headers would need Python's.
PyObject* THPVariable_Wrap(const at::TensorBase& tensor);
namespace torch {
void translate_exception_to_python(const std::exception_ptr&);
namespace jit {
c10::IValue toIValue(pybind11::handle, const c10::TypePtr&, std::optional<int32_t> length);
}  // namespace jit
}  // namespace torch

namespace remotedev {

// It is also the lock of everything in the fast path.
class Gil {
 public:
  Gil() : state_(PyGILState_Ensure()) {}
  Gil(const Gil&) = delete;
  Gil& operator=(const Gil&) = delete;
  ~Gil() { PyGILState_Release(state_); }

 private:
  int state_;
};

// Owns one reference. It must die with the GIL held.
class Ref {
 public:
  explicit Ref(PyObject* owned = nullptr) : object_(owned) {}
  Ref(const Ref& other) : object_(other.object_) { Py_IncRef(object_); }
  Ref(Ref&& other) noexcept : object_(other.release()) {}
  Ref& operator=(Ref other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Ref() { Py_DecRef(object_); }

  static Ref share(PyObject* borrowed) {
    Py_IncRef(borrowed);
    return Ref(borrowed);
  }
  PyObject* get() const { return object_; }
  PyObject* release() { return std::exchange(object_, nullptr); }

 private:
  PyObject* object_;
};

inline c10::IValue value_for(const c10::Argument& declared, PyObject* object) {
  return torch::jit::toIValue({object}, declared.real_type(), declared.N());
}

// Call it while the exception is being handled.
inline void set_python_error(const std::exception& error) {
  try {
    torch::translate_exception_to_python(std::current_exception());
  } catch (...) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
}

// An exception that reached ctypes would abort the process. ctypes raises the error set here.
template <class Body>
auto guarded(const Body& body) -> decltype(body()) {
  try {
    return body();
  } catch (const std::exception& error) {
    set_python_error(error);
  }
  return decltype(body())();
}

}  // namespace remotedev
