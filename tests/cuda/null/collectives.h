// NCCL, between the processes of one machine.
//
// Each call is recorded, and keeps its stream busy as one kernel does. Values that are only copied
// travel through files, up to 1 MB. A reduction gives each rank its own values.
#pragma once

#include <nccl.h>

#include <array>
#include <filesystem>
#include <fstream>
#include <functional>
#include <random>

#include "memory.h"

struct ncclComm {
  std::string folder;
  int rank, size, splits = 0;
  double done_at = 0;                  // Of its latest collective.
  std::map<int, long> sent, received;  // Messages so far, by peer.
};

namespace {

constexpr double NCCL_TIMEOUT_SECONDS = 120;
thread_local int group_depth = 0;
thread_local std::vector<std::function<ncclResult_t()>> pending;
thread_local std::string nccl_error;

ncclResult_t fail(ncclResult_t result, const std::string& reason) {
  nccl_error = reason;
  return result;
}
size_t size_of(ncclDataType_t type) {
  switch (type) {
    case ncclFloat16:
    case ncclBfloat16:
      return 2;
    case ncclInt32:
    case ncclUint32:
    case ncclFloat32:
      return 4;
    case ncclInt64:
    case ncclUint64:
    case ncclFloat64:
      return 8;
    default:
      return 1;
  }
}
std::string message_path(ncclComm_t comm, int from, int to, long number) {
  return comm->folder + "/" + std::to_string(from) + "-" + std::to_string(to) + "-" +
         std::to_string(number);
}
void send_to(ncclComm_t comm, int peer, const void* data, size_t size) {
  if (size > LARGEST_REAL_DEVICE_COPY) return;
  std::string path = message_path(comm, comm->rank, peer, comm->sent[peer]++);
  std::filesystem::create_directories(comm->folder);
  std::ofstream(path + ".draft", std::ios::binary).write(bytes_at(data), size);
  rename((path + ".draft").c_str(), path.c_str());
}
// It waits for the peer when the group of calls ends, so that one thread can drive several ranks.
void receive_from(ncclComm_t comm, int peer, void* data, size_t size) {
  if (size > LARGEST_REAL_DEVICE_COPY) return;
  pending.push_back([=, path = message_path(comm, peer, comm->rank, comm->received[peer]++)] {
    for (double end = now() + NCCL_TIMEOUT_SECONDS; access(path.c_str(), R_OK); usleep(1000)) {
      if (now() > end)
        return fail(ncclRemoteError, "rank " + std::to_string(peer) + " never made this call");
    }
    std::ifstream(path, std::ios::binary).read(bytes_at(data), size);
    unlink(path.c_str());
    return ncclSuccess;
  });
}
ncclResult_t run_pending() {
  if (!group_depth)
    for (auto& step : std::exchange(pending, {}))
      if (ncclResult_t result = step()) return result;
  return ncclSuccess;
}
// Peer `n` is sent what lies `n * step` bytes into `from`.
void exchange_with_all(ncclComm_t comm, const void* from, size_t step, void* to, size_t size) {
  for (int peer = 0; peer < comm->size; peer++) {
    send_to(comm, peer, static_cast<const char*>(from) + peer * step, size);
    receive_from(comm, peer, static_cast<char*>(to) + peer * size, size);
  }
}
ncclResult_t collective(const char* name, size_t size, ncclComm_t comm, cudaStream_t stream) {
  note(std::string("collective ") + name + " " + std::to_string(size));
  compute(stream, 1);
  comm->done_at = stream_of(stream).done_at;
  return state().fault ? ncclUnhandledCudaError : run_pending();
}
ncclResult_t reduction(const char* name, const void* from, void* to, size_t size, ncclComm_t comm,
                       cudaStream_t stream) {
  if (to && size <= LARGEST_REAL_DEVICE_COPY) memmove(bytes_at(to), bytes_at(from), size);
  return collective(name, size, comm, stream);
}

}  // namespace

extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}
const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclInvalidUsage ? "invalid usage" : "error";
}
const char* ncclGetLastError(ncclComm_t) { return nccl_error.c_str(); }
ncclResult_t ncclGroupStart() {
  group_depth++;
  return ncclSuccess;
}
ncclResult_t ncclGroupEnd() {
  group_depth--;
  return run_pending();
}

// Communicators. As with NCCL, two ranks cannot share a GPU, and NCCL_HOSTID tells machines apart.
ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  snprintf(id->internal, sizeof id->internal, "%d-%x", getpid(), std::random_device()());
  return ncclSuccess;
}
ncclResult_t ncclCommInitRank(ncclComm_t* out, int size, ncclUniqueId id, int rank) {
  note("collective ncclCommInitRank " + std::to_string(size));
  std::string folder =
      std::filesystem::temp_directory_path() / (std::string("nullcuda-nccl-") + id.internal);
  *out = new ncclComm{folder, rank, size};
  const char* host = getenv("NCCL_HOSTID");
  size_t own = std::hash<std::string>()(host ? host : "") + current;
  auto gpus = std::make_shared<std::vector<size_t>>(size);
  exchange_with_all(*out, &own, 0, gpus->data(), sizeof own);
  pending.push_back([gpus] {
    if (std::set(gpus->begin(), gpus->end()).size() == gpus->size()) return ncclSuccess;
    return fail(ncclInvalidUsage, "Duplicate GPU detected: two ranks are on one CUDA device");
  });
  return run_pending();
}
ncclResult_t ncclCommInitRankConfig(ncclComm_t* out, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t*) {
  return ncclCommInitRank(out, size, id, rank);
}
ncclResult_t ncclCommInitAll(ncclComm_t* out, int size, const int* devices) {
  ncclUniqueId id;
  ncclGetUniqueId(&id);
  ncclGroupStart();
  int before = current;
  for (int rank = 0; rank < size; rank++) {
    current = devices ? devices[rank] : rank;
    ncclCommInitRank(out + rank, size, id, rank);
  }
  current = before;
  return ncclGroupEnd();
}
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* out, ncclConfig_t*) {
  std::array<int, 3> own = {color, key, comm->rank};
  std::vector<decltype(own)> all(comm->size);
  exchange_with_all(comm, &own, 0, all.data(), sizeof own);
  int depth = std::exchange(group_depth, 0), rank = 0, size = 0;
  ncclResult_t result = run_pending();
  group_depth = depth;
  for (auto& each : all)
    if (each[0] == color) size++, rank += each < own;
  std::string folder =
      comm->folder + "-" + std::to_string(comm->splits++) + "-" + std::to_string(color);
  *out = color == NCCL_SPLIT_NOCOLOR ? nullptr : new ncclComm{folder, rank, size};
  return result;
}
ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) {
  *size = comm->size;
  return ncclSuccess;
}
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}
ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) {
  *error = ncclSuccess;
  return ncclSuccess;
}
ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  wait_until(comm->done_at, "communicator");
  return ncclSuccess;
}
ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  ncclCommFinalize(comm);
  note("collective ncclCommDestroy");
  rmdir(comm->folder.c_str());
  return ncclSuccess;
}
// A collective that it cuts short would leave wrong values here, and the other ranks waiting.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  note(comm->done_at > now() ? "collective ncclCommAbort unfinished" : "collective ncclCommAbort");
  rmdir(comm->folder.c_str());
  return ncclSuccess;
}

// Collectives.
ncclResult_t ncclAllReduce(const void* from, void* to, size_t n, ncclDataType_t type, ncclRedOp_t,
                           ncclComm_t comm, cudaStream_t s) {
  return reduction("ncclAllReduce", from, to, n * size_of(type), comm, s);
}
ncclResult_t ncclReduce(const void* from, void* to, size_t n, ncclDataType_t type, ncclRedOp_t,
                        int root, ncclComm_t comm, cudaStream_t s) {
  return reduction("ncclReduce", from, root == comm->rank ? to : nullptr, n * size_of(type), comm,
                   s);
}
ncclResult_t ncclReduceScatter(const void* from, void* to, size_t n, ncclDataType_t type,
                               ncclRedOp_t, ncclComm_t comm, cudaStream_t s) {
  size_t size = n * size_of(type);
  return reduction("ncclReduceScatter", static_cast<const char*>(from) + comm->rank * size, to,
                   size, comm, s);
}
ncclResult_t ncclBroadcast(const void* from, void* to, size_t n, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t s) {
  for (int peer = 0; root == comm->rank && peer < comm->size; peer++)
    send_to(comm, peer, from, n * size_of(type));
  receive_from(comm, root, to, n * size_of(type));
  return collective("ncclBroadcast", n * size_of(type), comm, s);
}
ncclResult_t ncclBcast(void* data, size_t n, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t s) {
  return ncclBroadcast(data, data, n, type, root, comm, s);
}
ncclResult_t ncclAllGather(const void* from, void* to, size_t n, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t s) {
  exchange_with_all(comm, from, 0, to, n * size_of(type));
  return collective("ncclAllGather", n * size_of(type), comm, s);
}
ncclResult_t ncclAlltoAll(const void* from, void* to, size_t n, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t s) {
  exchange_with_all(comm, from, n * size_of(type), to, n * size_of(type));
  return collective("ncclAlltoAll", n * size_of(type), comm, s);
}
ncclResult_t ncclGather(const void* from, void* to, size_t n, ncclDataType_t type, int root,
                        ncclComm_t comm, cudaStream_t s) {
  size_t size = n * size_of(type);
  send_to(comm, root, from, size);
  for (int peer = 0; root == comm->rank && peer < comm->size; peer++)
    receive_from(comm, peer, static_cast<char*>(to) + peer * size, size);
  return collective("ncclGather", size, comm, s);
}
ncclResult_t ncclSend(const void* from, size_t n, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t s) {
  send_to(comm, peer, from, n * size_of(type));
  return collective("ncclSend", n * size_of(type), comm, s);
}
ncclResult_t ncclRecv(void* to, size_t n, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t s) {
  receive_from(comm, peer, to, n * size_of(type));
  return collective("ncclRecv", n * size_of(type), comm, s);
}

}  // extern "C"
