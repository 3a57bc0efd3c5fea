// What the GPUs hold, when their streams will be done, and what they were asked.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <unordered_map>
#include <utility>
#include <vector>

#include "models.h"

namespace {

constexpr int PINNED = -1;

struct Block {
  size_t size;
  int device;
  // The host faults on a device's addresses, as on a real GPU. The bytes lie this much further on.
  size_t guard;
};
struct Graph {
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  int device;
  long kernels = 0;
  bool is_invalidated = false;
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
  std::set<Graph*> captures;  // Those under way.
  bool has_peer_access[MOST_DEVICES][MOST_DEVICES] = {};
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
#define LOCKED std::lock_guard<std::recursive_mutex> held(state().lock)

thread_local int current = 0;
thread_local struct {
  dim3 grid, block;
  size_t shared;
  cudaStream_t stream;
} pushed;
thread_local cudaStream_t library_stream = nullptr;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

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
// Says whether any capture under way was chosen.
template <class Chooses>
bool invalidate_captures(Chooses chooses) {
  LOCKED;
  bool any = false;
  for (Graph* graph : state().captures)
    if (chooses(*graph)) any = graph->is_invalidated = true;
  return any;
}
// For calls such as a wait or an allocation, which a capture's mode may forbid.
bool is_barred_by_capture() {
  if (capture_mode == cudaStreamCaptureModeRelaxed) return false;
  return invalidate_captures([](Graph& graph) {
    if (graph.thread == std::this_thread::get_id())
      return graph.mode != cudaStreamCaptureModeRelaxed;
    return graph.mode == cudaStreamCaptureModeGlobal && capture_mode == cudaStreamCaptureModeGlobal;
  });
}
cudaError_t wait_until(double time, const char* what) {
  if (is_barred_by_capture()) return cudaErrorStreamCaptureUnsupported;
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
}  // namespace
