// Streams, events and graphs.
#pragma once

#include "state.h"

extern "C" {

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
  if (invalidate_captures([&](Graph& graph) { return &graph == stream_of(s).capture; }))
    return cudaErrorStreamCaptureUnsupported;
  return wait_until(stream_of(s).done_at, "stream");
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
  if (is_barred_by_capture()) return cudaErrorStreamCaptureUnsupported;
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
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}
cudaError_t cudaStreamBeginCapture(cudaStream_t s, cudaStreamCaptureMode mode) {
  LOCKED;
  stream_of(s).capture = new Graph{mode, std::this_thread::get_id(), current};
  state().captures.insert(stream_of(s).capture);
  return cudaSuccess;
}
cudaError_t cudaStreamEndCapture(cudaStream_t s, cudaGraph_t* out) {
  LOCKED;
  Graph* graph = std::exchange(stream_of(s).capture, nullptr);
  if (!state().captures.erase(graph)) return cudaErrorIllegalState;
  *out = graph->is_invalidated ? nullptr : reinterpret_cast<cudaGraph_t>(graph);
  return graph->is_invalidated ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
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

}  // extern "C"
