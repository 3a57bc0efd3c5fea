// Only the calls whose answers torch needs are written out. build.py generates the rest.
// These are the controls, for __init__.py and the generated stubs.

#include "collectives.h"
#include "driver.h"
#include "libraries.h"
#include "memory.h"
#include "runtime.h"
#include "streams.h"

extern "C" {

void nullcuda_start_recording() {
  LOCKED;
  state().recording = true;
  state().record.clear();
}
const char* nullcuda_stop_recording() {
  LOCKED;
  state().recording = false;
  return (state().handed_out = state().record).c_str();
}
void nullcuda_set_kernel_seconds(double seconds) { state().kernel_seconds = seconds; }
void nullcuda_set_fault(int code) { state().fault = cudaError_t(code); }
int nullcuda_library_call(const char* name) {
  if (state().recording) note(std::string("library ") + name);
  compute(library_stream, 1);
  return 0;
}

}  // extern "C"
