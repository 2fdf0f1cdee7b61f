#include "arguments.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <optional>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "file/limits.h"

namespace vitrify::api {
namespace {

using Row = std::pair<vitrify_dtype, DType>;

/// The numbers on the left are fixed for ever, and those on the right are not.
constexpr std::array<Row, 10> dtypes{{{VITRIFY_BOOL, DType::Bool},
                                      {VITRIFY_UINT8, DType::U8},
                                      {VITRIFY_INT8, DType::I8},
                                      {VITRIFY_INT16, DType::I16},
                                      {VITRIFY_INT32, DType::I32},
                                      {VITRIFY_INT64, DType::I64},
                                      {VITRIFY_FLOAT16, DType::F16},
                                      {VITRIFY_BFLOAT16, DType::BF16},
                                      {VITRIFY_FLOAT32, DType::F32},
                                      {VITRIFY_FLOAT64, DType::F64}}};

/// Far more than the options will ever take, so a larger size was never initialised.
constexpr uint32_t most_option_bytes = 4096;

std::optional<DType> from_c(vitrify_dtype dtype) {
  const auto row = std::ranges::find(dtypes, dtype, &Row::first);
  return row != dtypes.end() ? std::optional(row->second) : std::nullopt;
}

}  // namespace

vitrify_dtype to_c(DType dtype) {
  const auto row = std::ranges::find(dtypes, dtype, &Row::second);
  expect(row != dtypes.end(), "every dtype has a number in vitrify.h");
  return row->first;
}

file::View view_of(const vitrify_tensor& tensor, std::string_view role, std::string_view name) {
  const std::optional<DType> dtype = from_c(tensor.dtype);
  const int rank = tensor.rank;
  require(dtype.has_value(), "the {} '{}' has the unknown dtype {}", role, name, tensor.dtype);
  require(rank >= 0 && std::cmp_less_equal(rank, file::limits::rank), "the {} '{}' has the rank {}",
          role, name, rank);
  require(rank == 0 || tensor.shape != nullptr, "the shape of the {} '{}' is NULL", role, name);

  file::View view{*dtype, {tensor.shape, tensor.shape + rank}, {}, tensor.data};
  if (tensor.byte_strides != nullptr) {
    view.strides.assign(tensor.byte_strides, tensor.byte_strides + rank);
  }
  return view;
}

std::vector<file::View> views_of(const vitrify_tensor* tensors, size_t count, std::string_view role,
                                 std::span<const deploy::Port> ports) {
  if (count != ports.size()) {
    fail(ErrorKind::Invalid, "the program has {} {}{} ({}), and was given {}", ports.size(), role,
         ports.size() == 1 ? "" : "s",
         join(ports, ", ", [](const deploy::Port& port) { return port.name; }), count);
  }
  require(count == 0 || tensors != nullptr, "the array of {}s is NULL", role);
  std::vector<file::View> views;
  views.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    views.push_back(view_of(tensors[i], role, ports[i].name));
  }
  return views;
}

void check_size(const void* structure, uint32_t size, size_t known, std::string_view name) {
  require(size >= known && size <= most_option_bytes,
          "a structure gives its size as {}: start it from VITRIFY_{}_INIT", size, name);
  // A caller that was built for a later release is served as long as it asks for nothing new.
  const std::string_view later(static_cast<const char*>(structure) + known, size - known);
  if (later.find_first_not_of('\0') != std::string_view::npos) {
    fail(ErrorKind::Unsupported, "an option is set that Vitrify {} lacks", vitrify_version());
  }
}

vitrify_options read_options(const vitrify_options* options, int threads) {
  vitrify_options own = VITRIFY_OPTIONS_INIT;
  if (options != nullptr) {
    const size_t known =
        options->size == offsetof(vitrify_options, device) ? options->size : sizeof own;
    check_size(options, options->size, known, "OPTIONS");
    std::memcpy(&own, options, known);
  }
  require(own.threads >= 0, "the options ask for {} threads", own.threads);
  if (own.threads == 0) own.threads = threads;
  return own;
}

}  // namespace vitrify::api

const char* vitrify_dtype_name(vitrify_dtype dtype) {
  const auto known = vitrify::api::from_c(dtype);
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the names are literals.
  return known ? name(*known).data() : nullptr;
}

size_t vitrify_dtype_size(vitrify_dtype dtype) {
  const auto known = vitrify::api::from_c(dtype);
  return known ? size_in_bytes(*known) : 0;
}
