// A backend for `two_states` that hands its state back to Triton through the calls that the TensorRT backend uses.
#include <cstdint>
#include <cstdlib>
#include <string>

using Handle = void*;
extern "C" {
Handle TRITONBACKEND_RequestInput(Handle, const char*, Handle*);
Handle TRITONBACKEND_InputBuffer(Handle, uint32_t, const float**, uint64_t*, int*, int64_t*);
Handle TRITONBACKEND_StateNew(Handle*, Handle, const char*, int, const int64_t*, uint32_t);
Handle TRITONBACKEND_StateBuffer(Handle, float**, uint64_t, int*, int64_t*);
Handle TRITONBACKEND_StateUpdate(Handle);
Handle TRITONBACKEND_ResponseNew(Handle*, Handle);
Handle TRITONBACKEND_ResponseOutput(Handle, Handle*, const char*, int, const int64_t*, uint32_t);
Handle TRITONBACKEND_OutputBuffer(Handle, float**, uint64_t, int*, int64_t*);
Handle TRITONBACKEND_ResponseSend(Handle, uint32_t, Handle);
Handle TRITONBACKEND_RequestRelease(Handle, uint32_t);

Handle TRITONBACKEND_ModelInstanceExecute(Handle, Handle* requests, uint32_t count) {
    const int64_t shape[] = {1, 8};
    const int fp32 = 11;
    for (Handle* request = requests; request < requests + count; ++request) {
        int memory = 0;
        int64_t device = 0;
        const auto read = [&](const std::string& name) {
            Handle input = nullptr;
            const float* values = nullptr;
            uint64_t size = 0;
            if (!TRITONBACKEND_RequestInput(*request, name.c_str(), &input))
                TRITONBACKEND_InputBuffer(input, 0, &values, &size, &memory, &device);
            memory = 0;
            return values;
        };
        const std::string names[] = {"h", read("h_1") ? "h_1" : "k"};
        float next[2][8], *buffer = nullptr;
        for (int s = 0; s < 2; ++s)
            for (int i = 0; i < 8; ++i) next[s][i] = read(names[s])[i] * (s ? 0.5f : 0.9f) + read("x")[i];
        Handle states[2], response, output;
        for (int s = 0; s < 2; ++s) {
            if (TRITONBACKEND_StateNew(&states[s], *request, (names[s] + "_next").c_str(), fp32, shape, 2)) std::abort();
            TRITONBACKEND_StateBuffer(states[s], &buffer, sizeof next[s], &(memory = 0), &device);
            for (int i = 0; i < 8; ++i) buffer[i] = next[s][i];
        }
        for (Handle state : states) TRITONBACKEND_StateUpdate(state);
        TRITONBACKEND_ResponseNew(&response, *request);
        TRITONBACKEND_ResponseOutput(response, &output, "y", fp32, shape, 2);
        TRITONBACKEND_OutputBuffer(output, &buffer, sizeof next[0], &(memory = 0), &device);
        for (int i = 0; i < 8; ++i) buffer[i] = next[0][i] - next[1][i];
        TRITONBACKEND_ResponseSend(response, 1, nullptr);
        TRITONBACKEND_RequestRelease(*request, 1);
    }
    return nullptr;
}
}
