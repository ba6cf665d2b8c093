// A TensorRT engine with its buffers and its state, for TensorRT 8.5 and later.
#pragma once

#include <memory>

#include "tensor.h"

namespace migrate {

// It runs on the current CUDA device. Use each instance from one thread at a time. Failures are exceptions.
class Engine {
public:
    // `firstState` is data/state.bin. `plugins` are the libraries of the bundle's kept plugins.
    explicit Engine(const std::string& path, Tensors firstState = {}, const std::vector<std::string>& plugins = {});
    ~Engine();

    // Runs once, in the first profile that takes the shapes. Outputs come without their padding.
    // State is carried from call to call; feed it by name to set it.
    Tensors run(const Tensors& inputs);

    // Starts the next call from the first state.
    void reset();

private:
    struct Parts;
    std::unique_ptr<Parts> parts;
};

}  // namespace migrate
