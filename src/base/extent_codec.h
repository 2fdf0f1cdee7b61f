#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "base/extent.h"

/// Sizes as plain numbers, for the cache on disk, which only this build reads.
namespace vitrify {

/// Appends an extent that holds no variable.
void encode(const Extent& extent, std::vector<int64_t>& numbers);
/// Takes one extent off the front of `numbers`.
Extent decode_extent(std::span<const int64_t>& numbers);
/// Takes one number off the front.
int64_t decode_number(std::span<const int64_t>& numbers);

/// Between numbers and an entry of that cache.
std::string_view bytes_of(std::span<const int64_t> numbers);
std::vector<int64_t> numbers_in(std::string_view bytes);

}  // namespace vitrify
