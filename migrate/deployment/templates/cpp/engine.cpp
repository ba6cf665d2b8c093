#include "engine.h"

#include <NvInfer.h>
#include <NvInferPlugin.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstdio>

#include "model.h"

#if NV_TENSORRT_MAJOR * 100 + NV_TENSORRT_MINOR < 805
#error "This needs TensorRT 8.5 or later (JetPack 5.1 or later)."
#endif

namespace migrate {
namespace {

namespace trt = nvinfer1;

struct Logger : trt::ILogger {
    void log(Severity severity, const char* message) noexcept override {
        if (severity <= Severity::kERROR) std::fprintf(stderr, "TensorRT: %s\n", message);
    }
};

void require(bool holds, const std::string& problem) {
    if (!holds) throw std::runtime_error(problem);
}

void cuda(cudaError_t status) {
    if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

Shape shapeOf(const trt::Dims& dims) {
    require(dims.nbDims >= 0, "the engine cannot work out its outputs' shapes");
    return Shape(dims.d, dims.d + dims.nbDims);
}

Type typeOf(trt::DataType type) {
    switch (type) {
        case trt::DataType::kFLOAT: return Type::float32;
        case trt::DataType::kHALF: return Type::float16;
        case trt::DataType::kINT8: return Type::int8;
        case trt::DataType::kUINT8: return Type::uint8;
        case trt::DataType::kINT32: return Type::int32;
#if NV_TENSORRT_MAJOR >= 10
        case trt::DataType::kINT64: return Type::int64;
#endif
        case trt::DataType::kBOOL: return Type::boolean;
        default: throw std::runtime_error("the engine has an input or output of a type that no bundle has");
    }
}

// Memory on the GPU, which only grows.
struct Buffer {
    std::unique_ptr<void, decltype(&cudaFree)> memory{nullptr, cudaFree};
    std::size_t size = 0;

    void* reserve(std::size_t bytes) {
        if (!memory || bytes > size) {
            void* address = nullptr;
            memory.reset();
            cuda(cudaMalloc(&address, size = std::max<std::size_t>(bytes, 1)));
            memory.reset(address);
        }
        return memory.get();
    }
};

}  // namespace

struct Engine::Parts {
    std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)> stream{nullptr, cudaStreamDestroy};
    std::map<std::string, Buffer> buffers;
    std::unique_ptr<trt::IRuntime> runtime;
    std::unique_ptr<trt::ICudaEngine> engine;
    std::unique_ptr<trt::IExecutionContext> context;
    std::vector<std::string> inputs, outputs;
    Tensors firstState, state;

    bool isOnHost(const std::string& name) const {
        return engine->getTensorLocation(name.c_str()) == trt::TensorLocation::kHOST;
    }

    // Returns why the profile does not take the input, or nothing.
    std::string misfit(int profile, const std::string& name, const Shape& shape) const {
        Shape low = shapeOf(engine->getTensorShape(name.c_str())), high = low;
        if (std::count(low.begin(), low.end(), -1)) {
            low = shapeOf(engine->getProfileShape(name.c_str(), profile, trt::OptProfileSelector::kMIN));
            high = shapeOf(engine->getProfileShape(name.c_str(), profile, trt::OptProfileSelector::kMAX));
        }
        bool fits = shape.size() == low.size();
        for (std::size_t i = 0; fits && i < shape.size(); ++i) fits = low[i] <= shape[i] && shape[i] <= high[i];
        return fits ? "" : "\n  '" + name + "' is " + toString(shape) + ", not " + toString(low) + " to " + toString(high);
    }

    void selectProfile(const std::map<std::string, const Tensor*>& feed) {
        std::string reasons;
        for (int profile = 0; profile < engine->getNbOptimizationProfiles(); ++profile) {
            const auto before = reasons.size();
            for (const auto& [name, tensor] : feed) reasons += misfit(profile, name, tensor->shape);
            if (reasons.size() > before) continue;
            if (profile != context->getOptimizationProfile())
                require(context->setOptimizationProfileAsync(profile, stream.get()), "the profile cannot be selected");
            return;
        }
        throw InputError("the engine does not take these shapes:" + reasons);
    }

    void* bind(const std::string& name, const Tensor& tensor) {
        void* address = isOnHost(name) ? const_cast<void*>(tensor.data<void>()) : buffers[name].reserve(tensor.bytes.size());
        require(context->setTensorAddress(name.c_str(), address), "'" + name + "' cannot be bound");
        return address;
    }

    // Finds each input among the caller's or in the state. One that needs another type is converted into `copies`.
    std::map<std::string, const Tensor*> gather(const Tensors& given, Tensors& copies) const {
        for (const auto& entry : given)
            if (!std::count(inputs.begin(), inputs.end(), entry.first))
                throw InputError("the engine has no input '" + entry.first + "'");
        std::map<std::string, const Tensor*> feed;
        for (const auto& name : inputs) {
            if (!given.count(name) && !state.count(name)) throw InputError("input '" + name + "' is missing");
            const Tensor& tensor = (given.count(name) ? given : state).at(name);
            const Type type = typeOf(engine->getTensorDataType(name.c_str()));
            std::size_t bytes = sizeOf(tensor.type);
            for (auto size : tensor.shape) bytes *= size;
            try {
                if (bytes != tensor.bytes.size()) throw InputError("its bytes do not fill its shape");
                feed[name] = tensor.type == type ? &tensor : &(copies[name] = tensor.as(type));
            } catch (const InputError& error) {
                throw InputError("input '" + name + "': " + error.what());
            }
        }
        return feed;
    }
};

Engine::Engine(const std::string& path, Tensors firstState, const std::vector<std::string>& plugins) : parts(new Parts) {
    static Logger logger;  // TensorRT keeps it for the life of the process.
    const std::string plan = readFile(path);
    cudaStream_t stream = nullptr;
    cuda(cudaStreamCreate(&stream));
    parts->stream.reset(stream);
    initLibNvInferPlugins(&logger, "");
    for (const auto& library : plugins)
        if (!dlopen((library.find('/') == std::string::npos ? "./" + library : library).c_str(), RTLD_NOW | RTLD_GLOBAL))
            throw InputError(dlerror());
    parts->runtime.reset(trt::createInferRuntime(logger));
    require(!!parts->runtime, "TensorRT does not start");
    parts->engine.reset(parts->runtime->deserializeCudaEngine(plan.data(), plan.size()));
    require(!!parts->engine, path + " does not load. An engine needs its plugins, and the TensorRT version and kind of "
                                    "GPU that built it.\n  Build it here:  python3 build_engine.py");
    parts->context.reset(parts->engine->createExecutionContext());
    require(!!parts->context, "the engine does not fit into the GPU's memory");
    for (int index = 0; index < parts->engine->getNbIOTensors(); ++index) {
        const char* name = parts->engine->getIOTensorName(index);
        (parts->engine->getTensorIOMode(name) == trt::TensorIOMode::kINPUT ? parts->inputs : parts->outputs).push_back(name);
    }
    parts->state = parts->firstState = std::move(firstState);
}

Engine::~Engine() = default;

void Engine::reset() { parts->state = parts->firstState; }

Tensors Engine::run(const Tensors& inputs) {
    auto& context = *parts->context;
    const cudaStream_t stream = parts->stream.get();
    Tensors copies, results;
    const auto feed = parts->gather(inputs, copies);
    parts->selectProfile(feed);
    for (const auto& [name, tensor] : feed) {
        trt::Dims dims{};
        dims.nbDims = int(tensor->shape.size());
        std::copy(tensor->shape.begin(), tensor->shape.end(), dims.d);
        require(context.setInputShape(name.c_str(), dims), "the engine rejects the shape of '" + name + "'");
        void* address = parts->bind(name, *tensor);
        if (!parts->isOnHost(name))
            cuda(cudaMemcpyAsync(address, tensor->bytes.data(), tensor->bytes.size(), cudaMemcpyHostToDevice, stream));
    }
    for (const auto& name : parts->outputs) {
        const Type type = typeOf(parts->engine->getTensorDataType(name.c_str()));
        parts->bind(name, results[name] = Tensor(type, shapeOf(context.getTensorShape(name.c_str()))));
    }
    require(context.enqueueV3(stream), "the engine failed to run");
    for (auto& [name, tensor] : results)
        if (!parts->isOnHost(name))
            cuda(cudaMemcpyAsync(tensor.bytes.data(), parts->buffers[name].memory.get(), tensor.bytes.size(),
                                 cudaMemcpyDeviceToHost, stream));
    cuda(cudaStreamSynchronize(stream));

    const auto output = [&](const std::string& name) -> Tensor& {
        if (!results.count(name)) throw InputError("the engine has no output '" + name + "': it is of another model");
        return results[name];
    };
    for (auto& [name, tensor] : parts->state) tensor = output(name + "_next");
    for (const auto& name : model::padded) {
        const Tensor sizes = output(name + "_shape").as(Type::int64);
        output(name) = output(name).corner(Shape(sizes.data<std::int64_t>(), sizes.data<std::int64_t>() + sizes.size()));
    }
    return results;
}

}  // namespace migrate
