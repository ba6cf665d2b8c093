// A plugin as they were written for UFF, with two outputs. For an image x of the shape [C, H, W]:
//   output 0 is gain * x + offsets[c], and output 1 is the index of each channel's largest value, plus `first`.
// With -DPLAIN it derives from IPluginV2, which only a network with an implicit batch takes.
#include <NvInfer.h>
#include <cstring>

using namespace nvinfer1;

namespace example {

constexpr int MOST_CHANNELS = 16;

struct Settings {
    float gain, offsets[MOST_CHANNELS];
    int first, channels, area;
};

__global__ void peaks(Settings s, float const* x, float* y, int* where) {
    int plane = blockIdx.x, best = 0;
    x += plane * s.area;
    for (int i = 0; i < s.area; ++i) {
        y[plane * s.area + i] = s.gain * x[i] + s.offsets[plane % s.channels];
        if (x[i] > x[best]) best = i;
    }
    where[plane] = s.first + best;
}

#ifdef PLAIN
using Base = IPluginV2;
#else
using Base = IPluginV2Ext;
#endif

class Peaks : public Base {
    Settings s;

public:
    explicit Peaks(Settings const& settings) : s(settings) {}
    char const* getPluginType() const noexcept override { return "Peaks_TRT"; }
    char const* getPluginVersion() const noexcept override { return "1"; }
    char const* getPluginNamespace() const noexcept override { return ""; }
    void setPluginNamespace(char const*) noexcept override {}
    int32_t getNbOutputs() const noexcept override { return 2; }
    int32_t initialize() noexcept override { return 0; }
    void terminate() noexcept override {}
    void destroy() noexcept override { delete this; }
    Base* clone() const noexcept override { return new Peaks(s); }
    size_t getWorkspaceSize(int32_t) const noexcept override { return 0; }
    size_t getSerializationSize() const noexcept override { return sizeof s; }
    void serialize(void* buffer) const noexcept override { std::memcpy(buffer, &s, sizeof s); }

    bool supportsFormat(DataType type, PluginFormat format) const noexcept override {
        // TensorRT asks about the outputs' types too.
        return (type == DataType::kFLOAT || type == DataType::kINT32) && format == PluginFormat::kLINEAR;
    }

    Dims getOutputDimensions(int32_t index, Dims const* inputs, int32_t) noexcept override {
        Dims dims = inputs[0];
        if (index == 1) dims.nbDims = 1;
        return dims;
    }

    void measure(Dims const& image) {
        s.channels = image.d[0];
        s.area = image.d[1] * image.d[2];
    }

#ifdef PLAIN
    void configureWithFormat(Dims const* inputs, int32_t, Dims const*, int32_t, DataType, PluginFormat,
                             int32_t) noexcept override { measure(inputs[0]); }
#else
    void configurePlugin(Dims const* inputs, int32_t, Dims const*, int32_t, DataType const*, DataType const*, bool const*,
                         bool const*, PluginFormat, int32_t) noexcept override { measure(inputs[0]); }
    bool isOutputBroadcastAcrossBatch(int32_t, bool const*, int32_t) const noexcept override { return false; }
    bool canBroadcastInputAcrossBatch(int32_t) const noexcept override { return false; }
    DataType getOutputDataType(int32_t index, DataType const*, int32_t) const noexcept override {
        return index == 0 ? DataType::kFLOAT : DataType::kINT32;
    }
#endif

    int32_t enqueue(int32_t batch, void const* const* inputs, void* const* outputs, void*,
                    cudaStream_t stream) noexcept override {
        peaks<<<batch * s.channels, 1, 0, stream>>>(s, static_cast<float const*>(inputs[0]),
                                                    static_cast<float*>(outputs[0]), static_cast<int*>(outputs[1]));
        return cudaGetLastError();
    }
};

class PeaksCreator : public IPluginCreator {
    PluginField fields[3] = {{"gain", nullptr, PluginFieldType::kFLOAT32, 1},
                             {"offsets", nullptr, PluginFieldType::kFLOAT32, MOST_CHANNELS},
                             {"first", nullptr, PluginFieldType::kINT32, 1}};
    PluginFieldCollection collection = {3, fields};

public:
    char const* getPluginName() const noexcept override { return "Peaks_TRT"; }
    char const* getPluginVersion() const noexcept override { return "1"; }
    char const* getPluginNamespace() const noexcept override { return ""; }
    void setPluginNamespace(char const*) noexcept override {}
    PluginFieldCollection const* getFieldNames() noexcept override { return &collection; }

    // It refuses a field that is missing or of another type.
    IPluginV2* createPlugin(char const*, PluginFieldCollection const* given) noexcept override {
        Settings s{};
        void* targets[] = {&s.gain, s.offsets, &s.first};
        int found = 0;
        for (int i = 0; i < given->nbFields; ++i) {
            for (int j = 0; j < 3; ++j) {
                PluginField const& field = given->fields[i];
                if (std::strcmp(field.name, fields[j].name) != 0) continue;
                if (field.type != fields[j].type || field.length > fields[j].length) return nullptr;
                std::memcpy(targets[j], field.data, 4 * field.length);
                ++found;
            }
        }
        return found == 3 ? new Peaks(s) : nullptr;
    }

    IPluginV2* deserializePlugin(char const*, void const* data, size_t) noexcept override {
        Settings s;
        std::memcpy(&s, data, sizeof s);
        return new Peaks(s);
    }
};

}  // namespace example

using example::PeaksCreator;

REGISTER_TENSORRT_PLUGIN(PeaksCreator);
