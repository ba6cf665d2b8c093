// Runs an engine on the bundle's samples, and compares its outputs with the stored ones.
//
// A sample holds in:NAME and out:NAME, and how to compare: rule:NAME for an array; list:NAME, limit:NAME and
// filled:NAME for the outputs of a suppression, whose rows may change places; count:NAME for their number.
#include <algorithm>
#include <cmath>
#include <cstdio>

#include "engine.h"
#include "model.h"

using namespace migrate;

namespace {

using Row = std::vector<long double>;
using Rows = std::vector<Row>;
enum { kShareOfValue, kFloor, kTies, kNoisyValues, kLargestNoise, kRmsNoise };  // The numbers of a rule.

Tensors withPrefix(const Tensors& sample, const std::string& prefix) {
    Tensors found;
    for (const auto& [name, tensor] : sample)
        if (name.rfind(prefix, 0) == 0) found[name.substr(prefix.size())] = tensor;
    return found;
}

// 0 for the same infinity or two NaNs, and infinite where only one side is either.
long double gap(long double got, long double want) {
    if (got == want || (std::isnan(got) && std::isnan(want))) return 0;
    return std::isnan(got - want) ? INFINITY : std::abs(got - want);
}

// These return what is wrong, or nothing.
std::string compareArray(const Tensor& got, const Tensor& want, const Tensor& rule) {
    if (got.shape != want.shape) return "the shape is " + toString(got.shape) + ", not " + toString(want.shape);
    long double largest = 0, largestExcess = 0, squares = 0;
    std::size_t misses = 0;
    for (std::size_t i = 0; i < want.size(); ++i) {
        const long double value = want.at(i), error = gap(got.at(i), value);
        const long double excess = error - rule.at(kFloor) - rule.at(kShareOfValue) * (std::isfinite(value) ? std::abs(value) : 0);
        largest = std::max(largest, error);
        if (excess <= 0) continue;
        ++misses;
        largestExcess = std::max(largestExcess, excess);
        squares += excess * excess;
    }
    if (misses <= rule.at(kTies) || (misses <= rule.at(kNoisyValues) && largestExcess <= rule.at(kLargestNoise) &&
                                     std::sqrt(squares / want.size()) <= rule.at(kRmsNoise)))
        return "";
    char text[100];
    std::snprintf(text, sizeof text, "%zu of %zu values differ, by up to %.3Lg", misses, want.size(), largest);
    return text;
}

// Joins the outputs of one list as a row for each detection of an image. The axis before `depth` numbers the rows.
Rows rowsOf(const Tensors& tensors, const std::vector<std::string>& names, int depth, std::size_t image) {
    Rows rows(tensors.at(names[0]).shape[depth - 1]);
    for (const auto& name : names) {
        const Tensor& tensor = tensors.at(name);
        std::size_t width = 1;
        for (std::size_t axis = depth; axis < tensor.shape.size(); ++axis) width *= tensor.shape[axis];
        for (std::size_t i = 0; i < rows.size() * width; ++i)
            rows[i / width].push_back(tensor.at(image * rows.size() * width + i));
    }
    return rows;
}

bool agree(const Row& got, const Row& want, const Row& limit) {
    for (std::size_t i = 0; i < want.size(); ++i)
        if (gap(got[i], want[i]) > limit[i]) return false;
    return true;
}

// Whether our rows fall in some column in which the reference's first `count` do, as sorted scores would.
bool isInOrder(const Rows& ours, const Rows& theirs, const Rows& limit, std::size_t count) {
    bool isSorted = false;
    for (std::size_t column = 0; count > 2 && column < theirs[0].size(); ++column) {
        const auto falls = [column](const Rows& rows, std::size_t end, long double slack) {
            for (std::size_t i = 1; i < end; ++i)
                if (rows[i][column] > rows[i - 1][column] + slack) return false;
            return true;
        };
        if (!falls(theirs, count, 0) || theirs[0][column] == theirs[count - 1][column]) continue;
        if (falls(ours, ours.size(), 2 * limit[0][column])) return true;
        isSorted = true;
    }
    return !isSorted;
}

// `drift` rises to the largest difference between the two sides' numbers of detections in one image.
std::string compareList(const Tensors& got, const Tensors& want, const Tensors& sample,
                        const std::vector<std::string>& names, long double& drift) {
    const int depth = sample.at("list:" + names[0]).at(1);
    for (const auto& name : names) {
        Shape shape = want.at(name).shape;
        if (got.at(name).shape.size() == shape.size()) shape[depth - 1] = got.at(names[0]).shape[depth - 1];
        if (got.at(name).shape != shape) return "the shape of " + name + " is " + toString(got.at(name).shape);
    }
    const Tensor& filled = sample.at("filled:" + names[0]);
    const Tensors limits = withPrefix(sample, "limit:");
    std::size_t total = 0, unmatched = 0;
    for (std::size_t image = 0; image < filled.size(); ++image) {
        const Rows theirs = rowsOf(want, names, depth, image), limit = rowsOf(limits, names, depth, image);
        Rows ours = rowsOf(got, names, depth, image);
        const std::size_t count = filled.at(image);
        while (count < theirs.size() && !ours.empty() && agree(ours.back(), theirs.back(), limit.back())) ours.pop_back();
        total += std::max(count, ours.size());
        drift = std::max(drift, gap(ours.size(), count));
        if (!isInOrder(ours, theirs, limit, count)) return "the detections are not in the reference's order";
        std::size_t missing = 0;
        for (std::size_t i = 0; i < count; ++i) {
            const auto partner = std::find_if(ours.begin(), ours.end(), [&](const Row& row) { return agree(row, theirs[i], limit[i]); });
            if (partner == ours.end() && i == 0) return "the best detection is missing";
            if (partner == ours.end()) ++missing;
            else ours.erase(partner);
        }
        unmatched += std::max(missing, ours.size());
    }
    if (unmatched <= std::size_t(model::unmatchedShare * total)) return "";
    return std::to_string(total - unmatched) + " of " + std::to_string(total) + " detections matched";
}

bool matches(Engine& engine, const std::string& path) {
    const Tensors sample = readTensors(path), want = withPrefix(sample, "out:");
    if (want.empty()) throw InputError(path + " holds no outputs");
    const Tensors got = engine.run(withPrefix(sample, "in:"));
    std::map<std::string, std::string> problems;
    std::map<int, std::vector<std::string>> lists;
    for (const auto& [name, expected] : want) {
        if (!got.count(name)) problems[name] = "the output is missing";
        else if (isFloat(got.at(name).type) != isFloat(expected.type)) problems[name] = "the type differs";
        else if (sample.count("list:" + name)) lists[sample.at("list:" + name).at(0)].push_back(name);
        else problems[name] = compareArray(got.at(name), expected, sample.at("rule:" + name));
    }
    long double drift = 0;
    for (const auto& [number, names] : lists) problems[names[0]] = compareList(got, want, sample, names, drift);
    for (auto [name, rule] : withPrefix(sample, "count:")) {
        rule.data<double>()[kFloor] += drift;
        if (got.count(name)) problems[name] = compareArray(got.at(name), want.at(name), rule);
    }
    bool passed = true;
    for (const auto& [name, problem] : problems) {
        if (!problem.empty()) std::fprintf(stderr, "%s: %s: %s\n", path.c_str(), name.c_str(), problem.c_str());
        passed &= problem.empty();
    }
    return passed;
}

}  // namespace

int main(int count, char** arguments) try {
    if (count < 3)
        throw InputError("usage: check ENGINE DATA [PLUGIN.so ...]\n  DATA is the project's folder `data`.\n"
                         "  Exit status: 0 the engine matches; 1 its values differ; 2 bad input; 3 cannot run.");
    if (!model::unprovable.empty()) throw InputError(model::unprovable);
    const std::string data = arguments[2];
    Engine engine(arguments[1], readTensors(data + "/state.bin"), {arguments + 3, arguments + count});
    bool passed = true;
    for (int i = 0; i < model::samples; ++i) passed &= matches(engine, data + "/sample-" + std::to_string(i) + ".bin");
    engine.reset();
    for (int i = 0; passed && i < model::calls; ++i) passed = matches(engine, data + "/call-" + std::to_string(i) + ".bin");
    std::printf("Engine %s %s (%d samples", passed ? "matches" : "does not match", model::reference.c_str(), model::samples);
    if (model::calls) std::printf(", and %d calls in a row", model::calls);
    std::puts(")");
    return passed ? 0 : 1;
} catch (const std::exception& error) {
    std::fprintf(stderr, "Error: %s\n", error.what());
    return dynamic_cast<const InputError*>(&error) ? 2 : 3;
}
