// Stands in for TensorRT, so that CI can test the project's logic. It is no evidence about TensorRT.
//
// A plan is the path of a recording. That holds N:in:NAME and N:out:NAME for each call that the engine can answer, and
// P:min:NAME and P:max:NAME for each profile. Any other input fails to run.
#pragma once
#include <algorithm>
#include <cstring>

#include "tensor.h"

#define NV_TENSORRT_MAJOR 10
#define NV_TENSORRT_MINOR 0

namespace nvinfer1 {

enum class DataType { kHALF, kFLOAT, kINT8 = 3, kINT32 = 5, kINT64, kUINT8, kBOOL = 11 };  // As migrate::Type.
enum class TensorLocation { kDEVICE, kHOST };
enum class TensorIOMode { kINPUT, kOUTPUT };
enum class OptProfileSelector { kMIN, kMAX };

struct Dims {
    int nbDims;
    std::int64_t d[8];
};

struct ILogger {
    enum class Severity { kERROR };
    virtual void log(Severity, const char*) noexcept = 0;
};

struct Recording {
    migrate::Tensors tensors;
    std::vector<std::string> names;

    const migrate::Tensor* find(int number, const std::string& kind, const std::string& name) const {
        const auto found = tensors.find(std::to_string(number) + ":" + kind + ":" + name);
        return found == tensors.end() ? nullptr : &found->second;
    }

    static Dims dimsOf(const migrate::Shape& shape) {
        Dims dims{int(shape.size()), {}};
        std::copy(shape.begin(), shape.end(), dims.d);
        return dims;
    }

    Dims end(int profile, const char* kind, const std::string& name) const {
        const auto& sizes = *find(profile, kind, name);
        return dimsOf({sizes.data<std::int64_t>(), sizes.data<std::int64_t>() + sizes.size()});
    }
};

struct IExecutionContext {
    const Recording& recording;
    int profile = 0;
    std::map<std::string, migrate::Shape> shapes{};
    std::map<std::string, void*> addresses{};

    int getOptimizationProfile() const { return profile; }
    bool setOptimizationProfileAsync(int index, void*) { return profile = index, true; }
    bool setTensorAddress(const char* name, void* address) { return addresses[name] = address; }

    bool setInputShape(const char* name, const Dims& dims) {
        shapes[name].assign(dims.d, dims.d + dims.nbDims);
        for (int i = 0; i < dims.nbDims; ++i)
            if (dims.d[i] < recording.end(profile, "min", name).d[i] || dims.d[i] > recording.end(profile, "max", name).d[i])
                return false;
        return true;
    }

    int call(bool byValue) {
        for (int number = 0; recording.find(number, "in", shapes.begin()->first); ++number) {
            bool fits = true;
            for (const auto& [name, shape] : shapes) {
                const auto& input = *recording.find(number, "in", name);
                fits = fits && input.shape == shape &&
                       !(byValue && std::memcmp(input.bytes.data(), addresses[name], input.bytes.size()));
            }
            if (fits) return number;
        }
        return -1;
    }

    Dims getTensorShape(const char* name) { return Recording::dimsOf(recording.find(call(false), "out", name)->shape); }

    bool enqueueV3(void*) {
        const int number = call(true);
        for (const auto& name : recording.names)
            if (const auto* output = recording.find(number, "out", name))
                std::memcpy(addresses.at(name), output->bytes.data(), output->bytes.size());
        return number >= 0;
    }
};

struct ICudaEngine : Recording {
    IExecutionContext* createExecutionContext() { return new IExecutionContext{*this}; }
    int getNbIOTensors() const { return names.size(); }
    const char* getIOTensorName(int index) const { return names[index].c_str(); }
    TensorIOMode getTensorIOMode(const char* name) const { return TensorIOMode(!find(0, "in", name)); }
    TensorLocation getTensorLocation(const char*) const { return TensorLocation::kDEVICE; }
    DataType getTensorDataType(const char* name) const { return DataType(find(0, find(0, "in", name) ? "in" : "out", name)->type); }
    Dims getTensorShape(const char* name) const { return dimsOf(migrate::Shape(find(0, "in", name)->shape.size(), -1)); }

    Dims getProfileShape(const char* name, int profile, OptProfileSelector which) const {
        return end(profile, which == OptProfileSelector::kMIN ? "min" : "max", name);
    }

    int getNbOptimizationProfiles() const {
        int count = 0;
        while (find(count, "min", names[0])) ++count;
        return count;
    }
};

struct IRuntime {
    ICudaEngine* deserializeCudaEngine(const char* plan, std::size_t size) {
        if (plan[0] != '/') return nullptr;
        auto* engine = new ICudaEngine{{migrate::readTensors({plan, size}), {}}};
        for (const std::string prefix : {"0:in:", "0:out:"})
            for (const auto& entry : engine->tensors)
                if (entry.first.rfind(prefix, 0) == 0) engine->names.push_back(entry.first.substr(prefix.size()));
        return engine;
    }
};

inline IRuntime* createInferRuntime(ILogger&) { return new IRuntime; }

}  // namespace nvinfer1
