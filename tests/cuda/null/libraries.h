// cuBLAS, cuFFT and cuDNN.
#pragma once

#include <cublasLt.h>
#include <cudnn.h>

#include "state.h"

namespace {

size_t size_of(cudnnDataType_t type) {
  return type == CUDNN_DATA_DOUBLE ? 8 : type == CUDNN_DATA_FLOAT ? 4 : 2;
}
struct TensorShape {
  cudnnDataType_t type;
  int rank, sizes[8];
};
struct Rnn {
  int gates, directions, inputs, hidden, layers;
  cudnnDataType_t type;
  size_t width(int layer, int part) const {
    return part >= gates ? hidden : layer < directions ? inputs : hidden * directions;
  }
  size_t matrix_offset(int layer, int part) const {
    size_t offset = 0;
    for (int i = 0; i < layer * 2 * gates + part; i++)
      offset += hidden * width(i / (2 * gates), i % (2 * gates));
    return offset;
  }
  size_t bias_offset(int layer, int part) const {
    return matrix_offset(layers * directions, 0) + size_t(layer * 2 * gates + part) * hidden;
  }
};
template <class Result>
cudnnStatus_t one_algorithm(int* count, Result* results) {
  *count = 1;
  *results = Result{};
  results->determinism = CUDNN_DETERMINISTIC;
  return CUDNN_STATUS_SUCCESS;
}

}  // namespace

extern "C" {

// cuBLAS.
cublasStatus_t cublasSetStream_v2(cublasHandle_t, cudaStream_t s) {
  library_stream = s;
  return CUBLAS_STATUS_SUCCESS;
}
size_t cublasLtGetVersion() { return CUBLAS_VERSION; }
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatmulPreference_t, int,
                                              cublasLtMatmulHeuristicResult_t* results,
                                              int* count) {
  *count = 1, *results = cublasLtMatmulHeuristicResult_t{};
  return CUBLAS_STATUS_SUCCESS;
}

// cuFFT.
int cufftXtMakePlanMany(int, int, void*, void*, long, long, int, void*, long, long, int, long,
                        size_t* work, int) {
  *work = 256;
  return 0;
}

// cuDNN, through its version 7 convolutions.
size_t cudnnGetVersion() { return CUDNN_VERSION; }
size_t cudnnGetCudartVersion() { return CUDART_VERSION; }
cudnnStatus_t cudnnGetProperty(libraryPropertyType part, int* value) {
  *value = part == MAJOR_VERSION   ? CUDNN_MAJOR
           : part == MINOR_VERSION ? CUDNN_MINOR
                                   : CUDNN_PATCHLEVEL;
  return CUDNN_STATUS_SUCCESS;
}
const char* cudnnGetErrorString(cudnnStatus_t) { return "error"; }
cudnnStatus_t cudnnSetStream(cudnnHandle_t, cudaStream_t s) {
  library_stream = s;
  return CUDNN_STATUS_SUCCESS;
}
cudnnStatus_t cudnnDropoutGetStatesSize(cudnnHandle_t, size_t* size) {
  *size = 1024;
  return CUDNN_STATUS_SUCCESS;
}
#define ALGORITHMS(KIND, RESULT, A, B, C)                                                         \
  cudnnStatus_t cudnnGetConvolution##KIND##Algorithm_v7(                                          \
      cudnnHandle_t, A, B, cudnnConvolutionDescriptor_t, C, int, int* count, RESULT* results) {   \
    return one_algorithm(count, results);                                                         \
  }                                                                                               \
  cudnnStatus_t cudnnFindConvolution##KIND##AlgorithmEx(                                          \
      cudnnHandle_t, A, const void*, B, const void*, cudnnConvolutionDescriptor_t, C, void*, int, \
      int* count, RESULT* results, void*, size_t) {                                               \
    note("search convolution");                                                                   \
    return one_algorithm(count, results);                                                         \
  }
ALGORITHMS(Forward, cudnnConvolutionFwdAlgoPerf_t, cudnnTensorDescriptor_t, cudnnFilterDescriptor_t,
           cudnnTensorDescriptor_t)
ALGORITHMS(BackwardData, cudnnConvolutionBwdDataAlgoPerf_t, cudnnFilterDescriptor_t,
           cudnnTensorDescriptor_t, cudnnTensorDescriptor_t)
ALGORITHMS(BackwardFilter, cudnnConvolutionBwdFilterAlgoPerf_t, cudnnTensorDescriptor_t,
           cudnnTensorDescriptor_t, cudnnFilterDescriptor_t)
cudnnStatus_t cudnnSetTensorNdDescriptor(cudnnTensorDescriptor_t d, cudnnDataType_t type, int rank,
                                         const int* sizes, const int*) {
  auto* shape = reinterpret_cast<TensorShape*>(d);
  shape->type = type, shape->rank = rank;
  std::copy(sizes, sizes + rank, shape->sizes);
  return CUDNN_STATUS_SUCCESS;
}
cudnnStatus_t cudnnGetTensorNdDescriptor(cudnnTensorDescriptor_t d, int, cudnnDataType_t* type,
                                         int* rank, int* sizes, int*) {
  auto* shape = reinterpret_cast<TensorShape*>(d);
  *type = shape->type, *rank = shape->rank;
  std::copy(shape->sizes, shape->sizes + shape->rank, sizes);
  return CUDNN_STATUS_SUCCESS;
}
cudnnStatus_t cudnnSetRNNDescriptor_v8(cudnnRNNDescriptor_t d, cudnnRNNAlgo_t, cudnnRNNMode_t mode,
                                       cudnnRNNBiasMode_t, cudnnDirectionMode_t direction,
                                       cudnnRNNInputMode_t, cudnnDataType_t type, cudnnDataType_t,
                                       cudnnMathType_t, int32_t inputs, int32_t hidden,
                                       int32_t projection, int32_t layers, cudnnDropoutDescriptor_t,
                                       uint32_t) {
  int gates = mode == CUDNN_LSTM ? 4 : mode == CUDNN_GRU ? 3 : 1;
  *reinterpret_cast<Rnn*>(d) = {
      gates, direction == CUDNN_BIDIRECTIONAL ? 2 : 1, inputs, hidden, layers, type};
  return projection && projection != hidden ? CUDNN_STATUS_NOT_SUPPORTED : CUDNN_STATUS_SUCCESS;
}
cudnnStatus_t cudnnGetRNNWeightSpaceSize(cudnnHandle_t, cudnnRNNDescriptor_t d, size_t* size) {
  auto* rnn = reinterpret_cast<Rnn*>(d);
  *size = rnn->bias_offset(rnn->layers * rnn->directions, 0) * size_of(rnn->type);
  return CUDNN_STATUS_SUCCESS;
}
cudnnStatus_t cudnnGetRNNWeightParams(cudnnHandle_t, cudnnRNNDescriptor_t d, int32_t layer, size_t,
                                      const void* space, int32_t part,
                                      cudnnTensorDescriptor_t matrix, void** matrix_at,
                                      cudnnTensorDescriptor_t bias, void** bias_at) {
  auto* rnn = reinterpret_cast<Rnn*>(d);
  char* base = const_cast<char*>(static_cast<const char*>(space));
  if (matrix)
    *reinterpret_cast<TensorShape*>(matrix) = {
        rnn->type, 3, {1, rnn->hidden, int(rnn->width(layer, part))}};
  if (bias) *reinterpret_cast<TensorShape*>(bias) = {rnn->type, 3, {1, rnn->hidden, 1}};
  if (matrix_at) *matrix_at = base + rnn->matrix_offset(layer, part) * size_of(rnn->type);
  if (bias_at) *bias_at = base + rnn->bias_offset(layer, part) * size_of(rnn->type);
  return CUDNN_STATUS_SUCCESS;
}
cudnnStatus_t cudnnGetRNNTempSpaceSizes(cudnnHandle_t, cudnnRNNDescriptor_t, cudnnForwardMode_t,
                                        cudnnRNNDataDescriptor_t, size_t* work, size_t* reserve) {
  *work = 1024;
  if (reserve) *reserve = 4096;
  return CUDNN_STATUS_SUCCESS;
}

// cuDNN's graph API, as far as attention needs it: each graph has one engine, and no workspace.
cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t,
                                           cudnnBackendDescriptor_t* out) {
  *out = calloc(1, 8);
  return CUDNN_STATUS_SUCCESS;
}
cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t) { return CUDNN_STATUS_SUCCESS; }
cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t, cudnnBackendAttributeName_t,
                                       cudnnBackendAttributeType_t type, int64_t room,
                                       int64_t* count, void* values) {
  size_t width = type == CUDNN_TYPE_INT64 ? 8 : type == CUDNN_TYPE_INT32 ? 4 : 0;
  if (count) *count = width || type == CUDNN_TYPE_BACKEND_DESCRIPTOR;
  if (values) memset(values, 0, room * width);
  return CUDNN_STATUS_SUCCESS;
}

}  // extern "C"
