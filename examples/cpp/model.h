// A plan that was exported with `--name model`, with its weights and with GPU memory for all its tensors.
#pragma once

#include <cuda.h>

#include <algorithm>
#include <cstdio>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "model_plan.h"
#include "safetensors.h"

inline void check(cudnn_compile_status status) {
  if (status) throw std::runtime_error(model_plan_last_error());
}

inline void check(CUresult result) {
  const char* name = "an unknown error";
  if (result) cuGetErrorName(result, &name);
  if (result) throw std::runtime_error(std::string("a call to the driver failed: ") + name);
}

// Makes a GPU's primary context current. A program that uses the CUDA runtime calls cudaSetDevice instead.
class Context {
 public:
  explicit Context(int ordinal) {
    check(cuInit(0));
    check(cuDeviceGet(&device_, ordinal));
    check(cuDevicePrimaryCtxRetain(&context_, device_));
    check(cuCtxPushCurrent(context_));
  }
  Context(const Context&) = delete;
  ~Context() {
    cuCtxPopCurrent(&context_);
    cuDevicePrimaryCtxRelease(device_);
  }

 private:
  CUdevice device_;
  CUcontext context_;
};

class Model {
 public:
  explicit Model(const safetensors::Checkpoint& checkpoint, int ordinal = 0) : context_(ordinal) {
    model_plan* plan;
    check(model_plan_create(ordinal, &plan));
    plan_.reset(plan);
    check(model_plan_set_weights(plan, checkpoint.arrays().data(), checkpoint.arrays().size()));

    CUstream stream;
    check(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    stream_.reset(stream);
    workspace_ = allocate(model_plan_info.workspace_bytes, 16);
    for (int i = 0; i < model_plan_info.num_params; ++i) params.push_back(model_plan_info.params[i].lowest);
    scalars.resize(model_plan_info.num_scalars);

    // Each tensor gets room for its largest size. An output with an alias, as a KV cache has, is written in place.
    tensors_.resize(model_plan_info.num_tensors);
    for (int i = 0; i < model_plan_info.num_tensors; ++i) {
      const cudnn_compile_tensor tensor = largest(i);
      if (!is_in_place(tensor)) tensors_[i] = allocate(tensor.bytes, tensor.alignment);
    }
    for (int i = 0; i < model_plan_info.num_tensors; ++i)
      if (!tensors_[i]) tensors_[i] = tensors_[largest(i).alias];
  }

  static int index_of(const char* name) {
    const int index = model_plan_find_tensor(name);
    if (index < 0) throw std::runtime_error(std::string("the plan has no tensor ") + name);
    return index;
  }

  static cudnn_compile_tensor largest(int index) { return describe(index, nullptr); }

  // At the present `params`.
  cudnn_compile_tensor tensor(int index) const { return describe(index, params.data()); }

  // The value of a parameter under the graph's `ranges`, or null if it has no such range.
  int64_t* param(std::string_view name) {
    for (size_t i = 0; i < params.size(); ++i)
      if (model_plan_info.params[i].name == name) return &params[i];
    return nullptr;
  }

  template <class Element>
  void write(int index, const std::vector<Element>& values) {
    if (values.size() * sizeof(Element) != tensor(index).bytes) throw std::runtime_error("an input has the wrong size");
    check(cuMemcpyHtoDAsync(address(index), values.data(), values.size() * sizeof(Element), stream_.get()));
    check(cuStreamSynchronize(stream_.get()));
  }

  void run() {
    const cudnn_compile_arguments arguments = {tensors_.data(), scalars.data(), params.data(), workspace_};
    check(model_plan_run(plan_.get(), &arguments, stream_.get()));
  }

  template <class Element>
  std::vector<Element> read(int index) {
    std::vector<Element> values(tensor(index).bytes / sizeof(Element));
    check(cuStreamSynchronize(stream_.get()));
    check(cuMemcpyDtoH(values.data(), address(index), values.size() * sizeof(Element)));
    return values;
  }

  std::vector<int64_t> params;
  std::vector<cudnn_compile_value> scalars;

 private:
  static cudnn_compile_tensor describe(int index, const int64_t* params) {
    cudnn_compile_tensor tensor;
    check(model_plan_describe_tensor(index, params, &tensor));
    return tensor;
  }

  static bool is_in_place(const cudnn_compile_tensor& tensor) {
    if (tensor.alias < 0) return false;
    const cudnn_compile_tensor alias = largest(tensor.alias);
    return alias.bytes >= tensor.bytes && alias.alignment >= tensor.alignment;
  }

  CUdeviceptr address(int index) const { return reinterpret_cast<CUdeviceptr>(tensors_[index]); }

  void* allocate(size_t bytes, size_t alignment) {
    CUdeviceptr start;
    check(cuMemAlloc(&start, bytes + alignment));
    allocations_.emplace_back(nullptr, [start](void*) { cuMemFree(start); });
    return reinterpret_cast<void*>((start + alignment - 1) / alignment * alignment);
  }

  // They are destroyed from the last to the first: the plan waits for the GPU before the memory goes.
  Context context_;
  std::vector<std::shared_ptr<void>> allocations_;
  std::unique_ptr<CUstream_st, decltype(&cuStreamDestroy)> stream_{nullptr, cuStreamDestroy};
  std::unique_ptr<model_plan, decltype(&model_plan_destroy)> plan_{nullptr, model_plan_destroy};
  std::vector<void*> tensors_;
  void* workspace_;
};

// Runs a program's `body` on its command-line arguments, of which it takes at least `least`. Returns the exit status.
template <class Body>
int run_main(int argc, char** argv, int least, const char* usage, Body body) {
  try {
    if (argc <= least) throw std::runtime_error(std::string("usage: ") + usage);
    body(std::vector<std::string>(argv + 1, argv + argc));
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
