#include "tensor.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <fstream>
#include <sstream>

namespace migrate {
namespace {

struct Half {
    std::uint16_t bits;

    operator long double() const {
        const int exponent = bits >> 10 & 31, fraction = bits & 1023;
        const float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                                          : std::ldexp(float(fraction + (exponent ? 1024 : 0)), std::max(exponent, 1) - 25);
        return bits >> 15 ? -size : size;
    }
};

// Calls `use` with a value of the C++ type that stands for `type`.
template <typename Use>
auto withType(Type type, Use use) {
    switch (type) {
        case Type::float16: return use(Half{});
        case Type::float32: return use(float{});
        case Type::float64: return use(double{});
        case Type::int8: return use(std::int8_t{});
        case Type::int16: return use(std::int16_t{});
        case Type::int32: return use(std::int32_t{});
        case Type::int64: return use(std::int64_t{});
        case Type::uint16: return use(std::uint16_t{});
        case Type::uint32: return use(std::uint32_t{});
        case Type::uint64: return use(std::uint64_t{});
        default: return use(std::uint8_t{});
    }
}

}  // namespace

std::size_t sizeOf(Type type) {
    return withType(type, [](auto value) { return sizeof value; });
}

bool isFloat(Type type) { return type <= Type::float64; }

std::string toString(const Shape& shape) {
    std::string text;
    for (auto size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
    return "[" + text + "]";
}

Tensor::Tensor(Type type, Shape shape) : type(type), shape(std::move(shape)) {
    std::size_t count = sizeOf(type);
    for (auto size : this->shape) {
        if (size < 0) throw InputError("the shape " + toString(this->shape) + " has an open dimension");
        count *= size;
    }
    bytes.resize(count);
}

long double Tensor::at(std::size_t index) const {
    return withType(type, [&](auto value) -> long double { return data<decltype(value)>()[index]; });
}

Tensor Tensor::as(Type other) const {
    if (other == type) return *this;
    if (isFloat(other) != isFloat(type)) throw InputError("floats and integers do not stand in for each other");
    Tensor result(other, shape);
    withType(other, [&](auto value) {
        using T = decltype(value);
        if constexpr (std::is_same_v<T, Half>) {
            throw InputError("it must be float16");
        } else {
            for (std::size_t i = 0; i < size(); ++i) {
                result.data<T>()[i] = std::is_integral_v<T> ? T(std::int64_t(at(i))) : T(at(i));
                if (!isFloat(other) && result.at(i) != at(i)) throw InputError("a value does not fit the engine's type");
            }
        }
    });
    return result;
}

Tensor Tensor::corner(const Shape& sizes) const {
    Shape kept = shape;
    for (std::size_t axis = 0; axis < std::min(sizes.size(), shape.size()); ++axis)
        kept[axis] = std::clamp<std::int64_t>(sizes[axis], 0, shape[axis]);
    Tensor result(type, kept);
    const std::size_t width = sizeOf(type);
    for (std::size_t i = 0; i < result.size(); ++i) {
        std::size_t from = 0, stride = 1, rest = i;
        for (auto axis = shape.size(); axis--; stride *= shape[axis]) {
            from += rest % kept[axis] * stride;
            rest /= kept[axis];
        }
        std::memcpy(&result.bytes[i * width], &bytes[from * width], width);
    }
    return result;
}

std::string readFile(const std::string& path) {
    std::ifstream file(path, std::ios::binary);
    std::ostringstream content;
    if (!(content << file.rdbuf())) throw InputError(path + " is missing, empty or unreadable");
    return content.str();
}

// The line "tensors 1 COUNT", and for each tensor the line "NAME_BYTES TYPE RANK SIZE...", its name and its bytes.
Tensors readTensors(const std::string& path) {
    std::istringstream file(readFile(path));
    const InputError damaged(path + " is damaged. Run `trt-migrate deploy` again");
    const auto number = [&](std::int64_t most) {
        std::int64_t value = -1;
        if (!(file >> value) || value < 0 || value > most) throw damaged;
        return value;
    };
    const std::int64_t length = file.rdbuf()->in_avail();
    std::string word;
    if (!(file >> word) || word != "tensors" || number(1) != 1) throw damaged;
    Tensors tensors;
    for (auto count = number(length); count > 0; --count) {
        std::string name(number(length), ' ');
        const auto type = Type(number(int(Type::boolean)));
        Shape shape(number(64));
        for (auto& size : shape) size = number(INT32_MAX);
        Tensor tensor(type, shape);
        file.ignore().read(name.data(), name.size()).read(tensor.data<char>(), tensor.bytes.size());
        if (!file) throw damaged;
        tensors[name] = std::move(tensor);
    }
    return tensors;
}

}  // namespace migrate
