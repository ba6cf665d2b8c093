// Arrays in host memory, and the files that hold them.
#pragma once

#include <cstdint>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

namespace migrate {

enum class Type { float16, float32, float64, int8, int16, int32, int64, uint8, uint16, uint32, uint64, boolean };
using Shape = std::vector<std::int64_t>;

std::size_t sizeOf(Type type);
bool isFloat(Type type);
std::string toString(const Shape& shape);

// Dense, with the last axis varying fastest.
struct Tensor {
    Tensor() = default;
    Tensor(Type type, Shape shape);  // Filled with zeros.

    std::size_t size() const { return bytes.size() / sizeOf(type); }
    template <typename T>
    T* data() { return reinterpret_cast<T*>(bytes.data()); }
    template <typename T>
    const T* data() const { return reinterpret_cast<const T*>(bytes.data()); }

    long double at(std::size_t index) const;
    Tensor as(Type other) const;               // Throws where an integer would change.
    Tensor corner(const Shape& sizes) const;   // The first sizes[i] entries of each axis i.

    Type type = Type::float32;
    Shape shape;
    std::vector<unsigned char> bytes;
};

using Tensors = std::map<std::string, Tensor>;

// A file, a name, a type or a shape is wrong.
struct InputError : std::runtime_error {
    using std::runtime_error::runtime_error;
};

std::string readFile(const std::string& path);
Tensors readTensors(const std::string& path);

}  // namespace migrate
