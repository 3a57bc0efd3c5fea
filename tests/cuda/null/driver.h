// CUDA's driver, as far as torch, Triton and Inductor call it.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include "memory.h"
#include "runtime.h"

namespace {

// A function belongs to the device that was current when it was loaded.
struct Function {
  std::string name;
  int device;
};

int succeed() { return 0; }
CUcontext context_of(int device) {
  return reinterpret_cast<CUcontext>(&state().default_streams[device]);
}

CUresult launch_loaded(CUfunction function, dim3 grid, CUstream stream) {
  if (reinterpret_cast<Function*>(function)->device != current) return CUDA_ERROR_INVALID_HANDLE;
  return CUresult(launch(function, grid, stream));
}

}  // namespace

extern "C" {

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** out, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  void* found = dlsym(RTLD_DEFAULT, name);
  *out = found ? found : reinterpret_cast<void*>(succeed);
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}
CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
// NVRTC asks for private tables, to reach the driver's cache. Told no, it compiles without one.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return CUDA_SUCCESS;
}
CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = cudaGetErrorString(cudaError_t(error));
  return CUDA_SUCCESS;
}

// Devices and contexts.
CUresult cuDeviceGetCount(int* count) {
  *count = device_count();
  return CUDA_SUCCESS;
}
CUresult cuDeviceGet(CUdevice* device, int index) {
  *device = index;
  return CUDA_SUCCESS;
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return CUresult(cudaDeviceGetAttribute(value, cudaDeviceAttr(attribute), device));
}
CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  *flags = 0, *active = 1;
  return CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = context_of(device);
  return CUDA_SUCCESS;
}
CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = context_of(current);
  return CUDA_SUCCESS;
}
CUresult cuCtxSetCurrent(CUcontext context) {
  if (context) current = reinterpret_cast<Stream*>(context) - state().default_streams;
  return CUDA_SUCCESS;
}
CUresult cuCtxGetDevice(CUdevice* device) {
  *device = current;
  return CUDA_SUCCESS;
}
CUresult cuCtxGetLimit(size_t* value, CUlimit) {
  *value = 1 << 20;
  return CUDA_SUCCESS;
}
CUresult cuCtxSetLimit(CUlimit, size_t) { return CUDA_SUCCESS; }

// Triton asks this of each pointer argument, and so refuses the host's memory and another GPU's.
CUresult cuPointerGetAttribute(void* out, CUpointer_attribute attribute, CUdeviceptr pointer) {
  const Block* block = block_of(reinterpret_cast<void*>(pointer));
  if (!block) return CUDA_ERROR_INVALID_VALUE;
  if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
    *static_cast<int*>(out) = std::max(block->device, 0);
  if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return CUDA_SUCCESS;
  *static_cast<CUdeviceptr*>(out) = pointer;
  bool is_reachable = block->device == PINNED || block->device == current ||
                      state().has_peer_access[current][block->device];
  return is_reachable ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

// Kernels that are compiled as the program runs.
CUresult cuModuleLoadData(CUmodule* out, const void*) {
  *out = reinterpret_cast<CUmodule>(&state());
  return CUDA_SUCCESS;
}
CUresult cuModuleLoad(CUmodule* out, const char* path) {
  return access(path, R_OK) ? CUDA_ERROR_FILE_NOT_FOUND : cuModuleLoadData(out, nullptr);
}
CUresult cuModuleGetFunction(CUfunction* out, CUmodule, const char* name) {
  LOCKED;
  auto* function = new Function{name, current};
  state().kernel_names[function] = function->name.c_str();
  *out = reinterpret_cast<CUfunction>(function);
  return CUDA_SUCCESS;
}
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024
           : attribute == CU_FUNC_ATTRIBUTE_NUM_REGS            ? 32
                                                                : 0;
  return CUDA_SUCCESS;
}
CUresult cuOccupancyMaxActiveClusters(int* count, CUfunction, const CUlaunchConfig*) {
  *count = model().processors;
  return CUDA_SUCCESS;
}
CUresult cuLaunchKernel(CUfunction f, unsigned x, unsigned y, unsigned z, unsigned, unsigned,
                        unsigned, unsigned, CUstream stream, void**, void**) {
  return launch_loaded(f, dim3(x, y, z), stream);
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction f, void**, void**) {
  return launch_loaded(f, dim3(c->gridDimX, c->gridDimY, c->gridDimZ), c->hStream);
}

// NVRTC, which torch uses for rare pointwise kernels.
int nvrtcVersion(int* major, int* minor) {
  *major = CUDART_VERSION / 1000, *minor = 0;
  return 0;
}
int nvrtcGetCUBINSize(void*, size_t* size) {
  *size = 1;
  return 0;
}
int nvrtcGetPTXSize(void*, size_t* size) {
  *size = 1;
  return 0;
}

}  // extern "C"
