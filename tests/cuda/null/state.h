// What the GPUs hold, when their streams will be done, and what they were asked.
#pragma once

#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <unordered_map>
#include <vector>

namespace {

constexpr double BUS_BYTES_PER_SECOND = 25e9;  // PCIe 4.0 x16
constexpr size_t LARGEST_REAL_DEVICE_COPY = 1 << 20;
constexpr int PINNED = -1, MOST_DEVICES = 8;

struct Block {
  size_t size;
  int device;
};
struct Graph {
  long kernels = 0;
};
struct Stream {
  double done_at = 0;
  Graph* capture = nullptr;
};
struct Event {
  double done_at = 0;
  Graph* capture = nullptr;
};

struct State {
  std::recursive_mutex lock;
  std::map<const char*, Block> blocks;
  std::unordered_map<const void*, const char*> kernel_names;
  std::vector<Stream*> streams[MOST_DEVICES];
  Stream default_streams[MOST_DEVICES];
  size_t allocated[MOST_DEVICES] = {};
  double kernel_seconds = 0;
  bool recording = false;
  std::string record, handed_out;
  cudaError_t fault = cudaSuccess;
};

State& state() {
  static State* it = new State;
  return *it;
}
#define LOCKED std::lock_guard<std::recursive_mutex> guard(state().lock)

thread_local int current = 0;
thread_local struct {
  dim3 grid, block;
  size_t shared;
  cudaStream_t stream;
} pushed;
thread_local cudaStream_t library_stream = nullptr;

long setting(const char* name, long otherwise) {
  const char* text = getenv(name);
  return text ? atol(text) : otherwise;
}
int device_count() {
  static int n = std::min<long>(setting("NULLCUDA_DEVICES", 2), MOST_DEVICES);
  return n;
}
size_t capacity() {
  static size_t n = size_t(setting("NULLCUDA_MEMORY_MB", 40960)) << 20;
  return n;
}

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}
void note(const std::string& line) {
  LOCKED;
  if (state().recording) state().record += line + "\n";
}
Stream& stream_of(cudaStream_t handle) {
  return uintptr_t(handle) < 16 ? state().default_streams[current]
                                : *reinterpret_cast<Stream*>(handle);
}
void occupy(cudaStream_t handle, double seconds) {
  LOCKED;
  Stream& stream = stream_of(handle);
  if (seconds > 0) stream.done_at = std::max(stream.done_at, now()) + seconds;
}
void compute(cudaStream_t handle, long kernels) {
  LOCKED;
  if (Graph* graph = stream_of(handle).capture) {
    graph->kernels += kernels;
    return;
  }
  occupy(handle, kernels * state().kernel_seconds);
}
cudaError_t wait_until(double time, const char* what) {
  note(std::string("sync ") + what);
  if (time > now()) std::this_thread::sleep_for(std::chrono::duration<double>(time - now()));
  return state().fault;
}
cudaError_t launch(const void* kernel, dim3 grid, cudaStream_t stream) {
  LOCKED;
  if (state().recording) {
    auto found = state().kernel_names.find(kernel);
    note(std::string("kernel ") + (found == state().kernel_names.end() ? "jit" : found->second) +
         " " + std::to_string(grid.x) + "x" + std::to_string(grid.y) + "x" +
         std::to_string(grid.z));
  }
  compute(stream, 1);
  return state().fault;
}
const Block* block_of(const void* pointer) {
  LOCKED;
  auto after = state().blocks.upper_bound(static_cast<const char*>(pointer));
  if (after == state().blocks.begin()) return nullptr;
  --after;
  return static_cast<const char*>(pointer) < after->first + after->second.size ? &after->second
                                                                               : nullptr;
}
bool on_device(const void* pointer) {
  auto* block = block_of(pointer);
  return block && block->device != PINNED;
}
cudaError_t allocate(void** out, size_t size, int device) {
  LOCKED;
  size = std::max<size_t>(size, 1);
  if (device != PINNED && state().allocated[device] + size > capacity())
    return cudaErrorMemoryAllocation;
  *out = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE,
              -1, 0);
  if (*out == MAP_FAILED) return cudaErrorMemoryAllocation;
  state().blocks[static_cast<char*>(*out)] = {size, device};
  if (device != PINNED) state().allocated[device] += size;
  return cudaSuccess;
}
cudaError_t release(void* pointer) {
  LOCKED;
  auto found = state().blocks.find(static_cast<char*>(pointer));
  if (found == state().blocks.end()) return cudaSuccess;
  if (found->second.device != PINNED) state().allocated[found->second.device] -= found->second.size;
  munmap(pointer, found->second.size);
  state().blocks.erase(found);
  return cudaSuccess;
}

}  // namespace
