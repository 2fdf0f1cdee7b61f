// Random expressions, simplified as they are built, against plain arithmetic at sample points.

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>

#include "base/checked.h"
#include "base/extent.h"

namespace vitrify {
namespace {

constexpr int points = 12;

/// An extent, with the value that it must have at each point.
struct Sample {
  Extent extent;
  std::array<int64_t, points> values{};
  std::string transform;
};

class World {
 public:
  explicit World(int seed) : random_(seed) {
    for (const Range range : {Range{1, INT64_MAX}, {2, 6}, {0, INT64_MAX}, {-4, 4}}) {
      Sample symbol{Extent::symbol(static_cast<int>(symbols_.size()), range)};
      for (int64_t& value : symbol.values)
        value = between(range.low, std::min<int64_t>(range.high, 6));
      symbol.transform = symbol.extent.to_string();
      symbols_.push_back(symbol);
    }
    for (const Sample& bound : {symbols_[0], symbols_[1], constant(4), constant(6),
                                combine('*', symbols_[0], symbols_[1])}) {
      Sample variable{Extent::variable(static_cast<int>(variables_.size()), bound.extent)};
      for (int p = 0; p < points; ++p) {
        // Half of the points are at an end, where a wrong bound shows.
        const int64_t last = bound.values[p] - 1;
        variable.values[p] = between(0, 1) == 0 ? between(0, 1) * last : between(0, last);
      }
      variable.transform = variable.extent.to_string();
      variables_.push_back(variable);
    }
    variables_[4].values = joined_loops().values;
  }

  Sample expression(int depth) {
    if (depth == 0 || between(0, 7) == 0) return leaf();
    const char operation = "+++-**//%%<>"[between(0, 11)];
    const Sample a = expression(depth - 1);
    const bool divides = operation == '/' || operation == '%';
    Sample b = divides || operation == '*' ? factor() : expression(depth - 1);
    while (divides && std::ranges::count(b.values, 0) > 0) b = factor();
    return combine(operation, a, b);
  }

  /// By substitution, so that this is tested too.
  int64_t value_at(const Extent& extent, int point) const {
    const Extent bound = extent.substitute([&](const Atom& atom) -> std::optional<Extent> {
      if (atom.kind == Atom::Kind::Symbol) return std::nullopt;
      return variables_[atom.id].values[point];
    });
    std::vector<int64_t> sizes;
    for (const Sample& symbol : symbols_) sizes.push_back(symbol.values[point]);
    return bound.evaluate(sizes);
  }

  /// Replaces variable 4, which runs to s0 * s1, by the two loops that it splits into.
  Extent split(const Extent& extent) const { return extent.substitute(4, joined_loops().extent); }

 private:
  Sample joined_loops() const {
    return combine('+', combine('*', variables_[0], symbols_[1]), variables_[1]);
  }

  int64_t between(int64_t low, int64_t high) {
    return std::uniform_int_distribution(low, high)(random_);
  }

  static Sample constant(int64_t value) {
    Sample sample{value, {}, std::to_string(value)};
    sample.values.fill(value);
    return sample;
  }

  Sample leaf() {
    const int64_t kind = between(0, 3);
    if (kind == 0) return constant(between(-4, 12));
    const std::vector<Sample>& from = kind == 1 ? symbols_ : variables_;
    return from[between(0, std::ssize(from) - 1)];
  }

  /// Mostly a size, as in a real index.
  Sample factor() {
    const int64_t kind = between(0, 9);
    if (kind < 4) return constant(std::array{2, 3, 4, 6, 8, 12, 24, -2}[between(0, 7)]);
    if (kind < 7) return symbols_[between(0, 2)];
    if (kind < 9) return combine("*+"[between(0, 1)], symbols_[between(0, 2)], factor());
    return expression(1);
  }

  static Sample combine(char operation, const Sample& a, const Sample& b) {
    const auto apply = [operation]<typename T>(const T& x, const T& y, auto divide) -> T {
      using std::max;
      using std::min;
      switch (operation) {
        case '+': return x + y;
        case '-': return x - y;
        case '*': return x * y;
        case '/': return divide(x, y);
        case '%': return x - y * divide(x, y);
        case '<': return min(x, y);
        default: return max(x, y);
      }
    };
    Sample result{apply(a.extent, b.extent, floor_div),
                  {},
                  "(" + a.transform + operation + b.transform + ")"};
    for (int p = 0; p < points; ++p) {
      result.values[p] = apply(a.values[p], b.values[p], checked::floor_div);
    }
    return result;
  }

  std::mt19937 random_;
  std::vector<Sample> symbols_;
  std::vector<Sample> variables_;
};

constexpr int seeds = 1500;

TEST(RandomExtents, KeepTheirValuesAndStayInTheirRanges) {
  for (int seed = 0; seed < seeds; ++seed) {
    World world(seed);
    const Sample sample = world.expression(4);
    SCOPED_TRACE("seed " + std::to_string(seed) + ": " + sample.transform);
    const Range range = sample.extent.range();
    for (int p = 0; p < points; ++p) {
      ASSERT_EQ(world.value_at(sample.extent, p), sample.values[p]) << sample.extent.to_string();
      ASSERT_LE(range.low, sample.values[p]);
      ASSERT_GE(range.high, sample.values[p]);
    }
  }
}

TEST(RandomExtents, KeepTheirValuesWhenALoopIsSplit) {
  for (int seed = 0; seed < seeds; ++seed) {
    World world(seed);
    const Sample sample = world.expression(3);
    SCOPED_TRACE("seed " + std::to_string(seed) + ": " + sample.transform);
    const Extent split = world.split(sample.extent);
    ASSERT_FALSE(split.depends_on(4));
    for (int p = 0; p < points; ++p) {
      ASSERT_EQ(world.value_at(split, p), sample.values[p]) << split.to_string();
    }
  }
}

TEST(RandomExtents, ProofsHoldAtEveryPoint) {
  int proofs = 0;
  for (int seed = 0; seed < seeds; ++seed) {
    World world(seed);
    const Sample a = world.expression(2);
    const Sample b = world.expression(2);
    // The greatest margin that is provable must not be more than any that is seen.
    int64_t least = INT64_MAX;
    for (int p = 0; p < points; ++p) least = std::min(least, b.values[p] - a.values[p]);
    ASSERT_FALSE(provably_less_equal(a.extent + least + 1, b.extent))
        << "seed " << seed << ": " << a.transform << " and " << b.transform;
    proofs += static_cast<int>(provably_less_equal(a.extent + least, b.extent));
  }
  EXPECT_GT(proofs, seeds / 20);
}

}  // namespace
}  // namespace vitrify
