// How the core calls Python.
#pragma once

#include "python_abi.h"
#include "services.h"

namespace remotedev {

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
