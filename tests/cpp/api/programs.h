#pragma once

#include <string>

/// The contents of small saved programs. They are made apart from the tests, which see only the
/// public headers.
namespace programs {

/// x: float32[batch, 2], for a batch of 1 to 64. Gives y = x @ weight + bias, and its total. The
/// weight is {{1, 2, 3}, {4, 5, 6}} and the bias {10, 20, 30}.
std::string linear();

/// step: int64[]. Adds it to the state `count`, which starts at 100, and gives that as `total`.
std::string counter();

/// a and b: int64[2]. Overwrites a with a / b.
std::string divide_in_place();

/// index: int64[1]. Gives that element of {7, 8, 9}.
std::string look_up();

}  // namespace programs
