// The little of Python's stable ABI that the core uses. Many systems lack Python's own headers.
#pragma once

#include <c10/util/python_stub.h>

#include <cstddef>
#include <utility>

#include "services.h"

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
}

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

// What `CompiledCore.connect_fast_path` hands over, for good.
struct Shared {
  PyObject *errors, *live, *next_handle, *follow_settings, *new_tensors, *clock;
  unsigned long main_thread;
};
inline Shared shared{};

// Takes a new reference, or throws the Python error that came in its place.
inline Ref checked(PyObject* result) {
  if (result == nullptr) {
    PyObject *type, *value, *trace;
    PyErr_Fetch(&type, &value, &trace);
    PyErr_NormalizeException(&type, &value, &trace);
    const Ref owned[] = {Ref(type), Ref(value), Ref(trace)};
    if (trace != nullptr) {
      PyException_SetTraceback(value, trace);
    }
    PyList_Append(shared.errors, value);
    ask("remotedev::raise_error");
  }
  return Ref(result);
}

inline Ref call(PyObject* function, PyObject* argument = nullptr) {
  return checked(PyObject_CallFunctionObjArgs(function, argument, nullptr));
}

inline Ref number(int64_t value) { return checked(PyLong_FromLongLong(value)); }

}  // namespace remotedev
