#include "graph/formats.h"

#include <array>

namespace vitrify {
namespace {

constexpr std::array<FormatInfo, 4> table{{
    {Format::Int8, "int8", DType::I8, 8, 0, -128, 127},
    {Format::Int4, "int4", DType::U8, 4, 0, 0, 15},
    {Format::Fp8, "fp8", DType::U8, 8, 4, -448, 448},
    {Format::Fp6, "fp6", DType::U8, 6, 3, -28, 28},
}};

}  // namespace

std::span<const FormatInfo> formats() { return table; }

const FormatInfo& info(Format format) { return table.at(static_cast<size_t>(format)); }

}  // namespace vitrify
