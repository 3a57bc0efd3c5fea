// Calls into Python. Going through torch's dispatcher brings back its exceptions, Ctrl-C included.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

namespace remotedev {

// Both become CUDA's in a process that says "cuda", before anything else is called.
inline auto device_type = c10::DeviceType::PrivateUse1;
inline auto dense_key = c10::DispatchKey::PrivateUse1;

// The names and arguments are those of `Services` in base.py.
template <class... Arguments>
c10::IValue ask(const char* name, const Arguments&... arguments) {
  torch::jit::Stack stack{c10::IValue(arguments)...};
  // The caller's modes, such as the compiler's fake tensors, have no part in this.
  const c10::impl::ExcludeDispatchKeyGuard without_modes(c10::python_ks);
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
  op.callBoxedForDispatchKey(c10::DispatchKey::PrivateUse1, stack);
  return stack.empty() ? c10::IValue() : stack.front();
}

}  // namespace remotedev
