// The CUDA runtime and driver.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include "state.h"

static int succeed() { return 0; }

extern "C" {

// Devices.
cudaError_t cudaGetDeviceCount(int* count) {
  *count = device_count();
  return cudaSuccess;
}
cudaError_t cudaGetDevice(int* device) {
  *device = current;
  return cudaSuccess;
}
cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= device_count()) return cudaErrorInvalidDevice;
  current = device;
  return cudaSuccess;
}
cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}
cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}
cudaError_t cudaGetLastError() { return state().fault; }
cudaError_t cudaPeekAtLastError() { return state().fault; }
const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorAssert:
      return "device-side assert triggered";
    case cudaErrorInvalidDevice:
      return "invalid device ordinal";
    case cudaErrorStreamCaptureUnsupported:
      return "operation not permitted when stream is capturing";
    default:
      return "error";
  }
}
const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int) {
  *p = cudaDeviceProp{};
  strcpy(p->name, "Null A100");
  p->major = 8, p->minor = 0, p->multiProcessorCount = 108, p->warpSize = 32;
  p->totalGlobalMem = capacity(), p->l2CacheSize = 40 << 20, p->memoryBusWidth = 5120;
  p->maxThreadsPerBlock = 1024, p->maxThreadsPerMultiProcessor = 2048,
  p->maxBlocksPerMultiProcessor = 32;
  p->regsPerBlock = p->regsPerMultiprocessor = 65536;
  p->sharedMemPerBlock = 48 << 10, p->sharedMemPerBlockOptin = 163 << 10,
  p->sharedMemPerMultiprocessor = 164 << 10;
  p->maxThreadsDim[0] = p->maxThreadsDim[1] = 1024, p->maxThreadsDim[2] = 64;
  p->maxGridSize[0] = 2147483647, p->maxGridSize[1] = p->maxGridSize[2] = 65535;
  p->unifiedAddressing = p->canMapHostMemory = p->cooperativeLaunch = 1;
  return cudaSuccess;
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor:
      *value = 8;
      break;
    case cudaDevAttrMultiProcessorCount:
      *value = 108;
      break;
    case cudaDevAttrWarpSize:
      *value = 32;
      break;
    case cudaDevAttrMaxThreadsPerBlock:
      *value = 1024;
      break;
    case cudaDevAttrMaxThreadsPerMultiProcessor:
      *value = 2048;
      break;
    case cudaDevAttrMaxGridDimX:
      *value = 2147483647;
      break;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ:
      *value = 65535;
      break;
    case cudaDevAttrMaxSharedMemoryPerBlock:
      *value = 48 << 10;
      break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      *value = 163 << 10;
      break;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      *value = 164 << 10;
      break;
    default:
      *value = 0;
  }
  return cudaSuccess;
}
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = 1;
  return cudaSuccess;
}
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* most) {
  *least = 0, *most = -5;
  return cudaSuccess;
}
cudaError_t cudaDeviceSynchronize() {
  double last = state().default_streams[current].done_at;
  {
    LOCKED;
    for (Stream* stream : state().streams[current]) last = std::max(last, stream->done_at);
  }
  return wait_until(last, "device");
}

// Memory.
cudaError_t cudaMalloc(void** out, size_t size) { return allocate(out, size, current); }
cudaError_t cudaHostAlloc(void** out, size_t size, unsigned) { return allocate(out, size, PINNED); }
cudaError_t cudaFree(void* pointer) { return release(pointer); }
cudaError_t cudaFreeHost(void* pointer) { return release(pointer); }
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = capacity(), *free = capacity() - state().allocated[current];
  return cudaSuccess;
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* out, const void* pointer) {
  *out = cudaPointerAttributes{};
  if (const Block* block = block_of(pointer)) {
    out->type = block->device == PINNED ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    out->device = std::max(block->device, 0);
  }
  return cudaSuccess;
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind,
                            cudaStream_t stream) {
  bool up = on_device(to), down = on_device(from);
  if (up && down) {
    note("copy device " + std::to_string(size));
    if (size <= LARGEST_REAL_DEVICE_COPY) memmove(to, from, size);
    compute(stream, 1);
    return state().fault;
  }
  bool pinned = block_of(up ? from : to);
  note(std::string("copy ") + (up ? "up " : "down ") + (pinned ? "pinned " : "pageable ") +
       std::to_string(size));
  memmove(to, from, size);
  if (down && state().recording) memset(to, 0, size);  // Stale bytes must not steer a program.
  occupy(stream, size / BUS_BYTES_PER_SECOND);
  // The driver stages a small pageable upload. Any other pageable copy waits for the stream.
  if (!pinned && (!up || size > 64 << 10)) return wait_until(stream_of(stream).done_at, "pageable");
  return state().fault;
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, size, kind, nullptr);
  return cudaStreamSynchronize(nullptr);
}
cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
}
cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  note("memset " + std::to_string(size));
  if (size <= LARGEST_REAL_DEVICE_COPY) memset(to, value, size);
  compute(stream, 1);
  return state().fault;
}
cudaError_t cudaMemset(void* to, int value, size_t size) {
  return cudaMemsetAsync(to, value, size, nullptr);
}

// Streams, events and graphs.
cudaError_t cudaStreamCreate(cudaStream_t* out) {
  LOCKED;
  *out = reinterpret_cast<cudaStream_t>(state().streams[current].emplace_back(new Stream));
  return cudaSuccess;
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* out, unsigned) { return cudaStreamCreate(out); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* out, unsigned, int) {
  return cudaStreamCreate(out);
}
cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}
cudaError_t cudaStreamQuery(cudaStream_t s) {
  return stream_of(s).done_at > now() ? cudaErrorNotReady : state().fault;
}
cudaError_t cudaStreamSynchronize(cudaStream_t s) {
  return stream_of(s).capture ? cudaErrorStreamCaptureUnsupported
                              : wait_until(stream_of(s).done_at, "stream");
}
cudaError_t cudaEventCreate(cudaEvent_t* out) {
  *out = reinterpret_cast<cudaEvent_t>(new Event);
  return cudaSuccess;
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* out, unsigned) { return cudaEventCreate(out); }
cudaError_t cudaEventDestroy(cudaEvent_t e) {
  delete reinterpret_cast<Event*>(e);
  return cudaSuccess;
}
cudaError_t cudaEventRecord(cudaEvent_t e, cudaStream_t s) {
  *reinterpret_cast<Event*>(e) = {std::max(now(), stream_of(s).done_at), stream_of(s).capture};
  return state().fault;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t e, cudaStream_t s, unsigned) {
  return cudaEventRecord(e, s);
}
cudaError_t cudaEventQuery(cudaEvent_t e) {
  return reinterpret_cast<Event*>(e)->done_at > now() ? cudaErrorNotReady : state().fault;
}
cudaError_t cudaEventSynchronize(cudaEvent_t e) {
  return wait_until(reinterpret_cast<Event*>(e)->done_at, "event");
}
cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  *ms = 1e3 * (reinterpret_cast<Event*>(end)->done_at - reinterpret_cast<Event*>(start)->done_at);
  return cudaSuccess;
}
cudaError_t cudaStreamWaitEvent(cudaStream_t s, cudaEvent_t e, unsigned) {
  LOCKED;
  stream_of(s).done_at = std::max(stream_of(s).done_at, reinterpret_cast<Event*>(e)->done_at);
  return cudaSuccess;
}
cudaError_t cudaStreamBeginCapture(cudaStream_t s, cudaStreamCaptureMode) {
  stream_of(s).capture = new Graph;
  return cudaSuccess;
}
cudaError_t cudaStreamEndCapture(cudaStream_t s, cudaGraph_t* out) {
  *out = reinterpret_cast<cudaGraph_t>(stream_of(s).capture);
  stream_of(s).capture = nullptr;
  return cudaSuccess;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t s, cudaStreamCaptureStatus* status) {
  *status = stream_of(s).capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t s, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
  if (id) *id = uintptr_t(stream_of(s).capture);
  if (graph) *graph = reinterpret_cast<cudaGraph_t>(stream_of(s).capture);
  if (dependencies) *dependencies = 0;
  return cudaStreamIsCapturing(s, status);
}
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = reinterpret_cast<Graph*>(graph)->kernels;
  return cudaSuccess;
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* out, cudaGraph_t graph,
                                          unsigned long long) {
  *out = reinterpret_cast<cudaGraphExec_t>(graph);
  return cudaSuccess;
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t s) {
  note("graph " + std::to_string(reinterpret_cast<Graph*>(graph)->kernels));
  compute(s, reinterpret_cast<Graph*>(graph)->kernels);
  return state().fault;
}

// Kernels.
void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}
void __cudaRegisterFunction(void**, const char* host, char*, const char* name, int, void*, void*,
                            void*, void*, int*) {
  LOCKED;
  state().kernel_names[host] = name;
}
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  pushed = {grid, block, shared, stream};
  return 0;
}
cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared,
                                       cudaStream_t* stream) {
  *grid = pushed.grid, *block = pushed.block, *shared = pushed.shared, *stream = pushed.stream;
  return cudaSuccess;
}
cudaError_t __cudaGetKernel(const void** kernel, const void* host) {
  *kernel = host;
  return cudaSuccess;
}
cudaError_t __cudaLaunchKernel(const void* f, dim3 grid, dim3, void**, size_t, cudaStream_t s) {
  return launch(f, grid, s);
}
cudaError_t cudaLaunchKernel(const void* f, dim3 grid, dim3, void**, size_t, cudaStream_t s) {
  return launch(f, grid, s);
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* c, const void* f, void**) {
  return launch(f, c->gridDim, c->stream);
}
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* out, const void*) {
  *out = cudaFuncAttributes{};
  out->maxThreadsPerBlock = 1024, out->numRegs = 32, out->ptxVersion = out->binaryVersion = 80;
  return cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  *blocks = 2;
  return cudaSuccess;
}

// The driver, and the compiler that torch uses for rare pointwise kernels.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** out, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  void* found = dlsym(RTLD_DEFAULT, name);
  *out = found ? found : reinterpret_cast<void*>(succeed);
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}
CUresult cuDeviceGet(CUdevice* device, int index) {
  *device = index;
  return CUDA_SUCCESS;
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return CUresult(cudaDeviceGetAttribute(value, cudaDeviceAttr(attribute), device));
}
CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(&state());
  return CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  *flags = 0, *active = 1;
  return CUDA_SUCCESS;
}
CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "error";
  return CUDA_SUCCESS;
}
CUresult cuModuleGetFunction(CUfunction* out, CUmodule, const char*) {
  *out = reinterpret_cast<CUfunction>(&state());
  return CUDA_SUCCESS;
}
CUresult cuLaunchKernel(CUfunction f, unsigned x, unsigned y, unsigned z, unsigned, unsigned,
                        unsigned, unsigned, CUstream stream, void**, void**) {
  return CUresult(launch(f, dim3(x, y, z), stream));
}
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
