// The part of CUDA that engine.cpp calls, in host memory.
#pragma once
#include <cstdlib>
#include <cstring>

enum cudaError_t { cudaSuccess };
enum { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };
struct CUstream_st {};
using cudaStream_t = CUstream_st*;

inline const char* cudaGetErrorString(cudaError_t) { return ""; }
inline cudaError_t cudaMalloc(void** address, std::size_t size) { return *address = std::malloc(size), cudaSuccess; }
inline cudaError_t cudaFree(void* address) { return std::free(address), cudaSuccess; }
inline cudaError_t cudaStreamCreate(cudaStream_t* stream) { return *stream = new CUstream_st, cudaSuccess; }
inline cudaError_t cudaStreamDestroy(cudaStream_t stream) { return delete stream, cudaSuccess; }
inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
inline cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t size, int, cudaStream_t) {
    return std::memcpy(to, from, size), cudaSuccess;
}
