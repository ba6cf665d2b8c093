// call LIBRARY FUNCTION [NAME TYPE HEX]... loads a box parser as nvinfer does, and prints its objects.
#include <dlfcn.h>

#include <cstdio>

#include "nvdsinfer_custom_impl.h"

int main(int count, char** words) {
    const auto parse = NvDsInferParseCustomFunc(dlsym(dlopen(words[1], RTLD_NOW), words[2]));
    std::vector<NvDsInferLayerInfo> layers;
    for (char** word = words + 3; word < words + count; word += 3) {
        const std::string hex = word[2];
        auto* bytes = new unsigned char[hex.size() / 2];
        for (std::size_t i = 0; i < hex.size() / 2; ++i) bytes[i] = std::stoi(hex.substr(2 * i, 2), nullptr, 16);
        NvDsInferLayerInfo layer{};
        layer.layerName = word[0];
        layer.dataType = NvDsInferDataType(std::stoi(word[1]));
        layer.inferDims.numElements = hex.size() / 8;
        layer.buffer = bytes;
        layers.push_back(layer);
    }
    NvDsInferParseDetectionParams settings;
    settings.perClassPreclusterThreshold.assign(settings.numClassesConfigured = 4, 0.5f);
    std::vector<NvDsInferObjectDetectionInfo> objects;
    if (!parse(layers, {200, 100, 3}, settings, objects)) return 1;
    for (const auto& o : objects)
        std::printf("%u %f %f %f %f %f\n", o.classId, o.detectionConfidence, o.left, o.top, o.width, o.height);
}
