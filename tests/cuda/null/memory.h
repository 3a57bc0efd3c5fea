// Device and pinned memory, and copies.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include "state.h"

namespace {

constexpr double BUS_BYTES_PER_SECOND = 25e9;  // PCIe 4.0 x16
constexpr size_t LARGEST_REAL_DEVICE_COPY = 1 << 20;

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
char* bytes_at(const void* pointer) {
  const Block* block = block_of(pointer);
  return const_cast<char*>(static_cast<const char*>(pointer)) + (block ? block->guard : 0);
}
cudaError_t allocate(void** out, size_t size, int device) {
  LOCKED;
  if (is_barred_by_capture()) return cudaErrorStreamCaptureUnsupported;
  size = std::max<size_t>(size, 1);
  if (device != PINNED && state().allocated[device] + size > capacity())
    return cudaErrorMemoryAllocation;
  size_t page = getpagesize();
  size_t guard = device != PINNED && is_guarded() ? (size + page - 1) / page * page : 0;
  *out = mmap(nullptr, guard + size, PROT_READ | PROT_WRITE,
              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*out == MAP_FAILED) return cudaErrorMemoryAllocation;
  mprotect(*out, guard, PROT_NONE);
  state().blocks[static_cast<char*>(*out)] = {size, device, guard};
  if (device != PINNED) state().allocated[device] += size;
  return cudaSuccess;
}
cudaError_t release(void* pointer) {
  LOCKED;
  auto found = state().blocks.find(static_cast<char*>(pointer));
  if (found == state().blocks.end()) return cudaSuccess;
  if (found->second.device != PINNED) state().allocated[found->second.device] -= found->second.size;
  munmap(pointer, found->second.guard + found->second.size);
  state().blocks.erase(found);
  return cudaSuccess;
}

}  // namespace

extern "C" {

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
    if (size <= LARGEST_REAL_DEVICE_COPY) memmove(bytes_at(to), bytes_at(from), size);
    compute(stream, 1);
    return state().fault;
  }
  bool pinned = block_of(up ? from : to);
  note(std::string("copy ") + (up ? "up " : "down ") + (pinned ? "pinned " : "pageable ") +
       std::to_string(size));
  memmove(bytes_at(to), bytes_at(from), size);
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
  if (size <= LARGEST_REAL_DEVICE_COPY) memset(bytes_at(to), value, size);
  compute(stream, 1);
  return state().fault;
}
cudaError_t cudaMemset(void* to, int value, size_t size) {
  return cudaMemsetAsync(to, value, size, nullptr);
}

}  // extern "C"
